"""A primal-dual interior-point method for losses with kinks, on dense copies of few rows."""
