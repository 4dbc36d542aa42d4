"""Approximations P of the Hessian H that are cheap to invert."""
