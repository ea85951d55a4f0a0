"""The engine's own scheduler with a clock in place of the model, and the search against it."""
