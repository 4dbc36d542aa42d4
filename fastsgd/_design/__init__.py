"""Checked rows as solvers read them: blocks, layouts of the design matrix, statistics."""
