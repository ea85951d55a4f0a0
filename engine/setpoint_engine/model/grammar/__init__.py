"""Constrained output. Start at `matching`."""
