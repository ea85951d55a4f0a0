"""Mistral: no biases, and a sliding window on every layer or on those that `layer_types` names."""

from setpoint_engine.model.architecture import Architecture


class Config(Architecture):
    pass
