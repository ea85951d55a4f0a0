"""Tiny checkpoints, and real engines and gateways to run them on."""
