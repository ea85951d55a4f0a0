"""Simulated deployments, which tests and benchmarks share."""
