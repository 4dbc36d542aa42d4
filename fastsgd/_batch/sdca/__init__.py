"""Stochastic dual coordinate ascent."""
