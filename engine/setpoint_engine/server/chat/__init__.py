"""Tool calls and thinking: how a model writes them, and how they are read and held to their schemas."""
