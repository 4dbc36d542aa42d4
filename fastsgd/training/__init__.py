"""What happens around the solvers: input checks, sources of blocks, the epoch loop. Private."""
