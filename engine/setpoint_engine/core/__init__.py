"""Knobs, requests, KV block accounting and the scheduler. No torch, clock or I/O."""
