"""What the benchmarks share: problems, exact optima, the baseline, clocks and targets."""
