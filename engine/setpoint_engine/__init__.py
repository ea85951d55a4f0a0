"""A continuous-batching inference engine whose knobs move while it serves."""
