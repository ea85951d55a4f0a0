"""From a model's name to its config, weights and adapters. Start at `model`."""
