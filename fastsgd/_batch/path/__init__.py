"""Regularisation paths: the optimum for each of many alphas, on each of several folds."""
