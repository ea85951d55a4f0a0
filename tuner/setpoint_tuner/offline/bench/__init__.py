"""Sends a workload to any OpenAI-compatible server, and measures from outside."""
