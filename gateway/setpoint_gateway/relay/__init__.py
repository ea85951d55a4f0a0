"""Carries bytes between a client and an engine. Start at `proxy`."""
