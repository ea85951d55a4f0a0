"""Loads a checkpoint, runs one planned step, and samples."""
