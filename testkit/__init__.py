"""What the tests and the benchmarks share. Neither imports the other."""
