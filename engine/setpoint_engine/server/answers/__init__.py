"""Writes a job's deltas in the shape of the API that was called."""
