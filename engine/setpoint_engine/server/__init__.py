"""The step loop, and the HTTP API in front of it."""
