"""Flags that several commands share, and vLLM's."""
