"""What happens around the solvers: settings, the epoch loop, checkpoints."""
