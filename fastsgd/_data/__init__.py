"""Reading input, and the matrix, blocks and statistics that solvers work on."""
