"""Llama 2 and 3.x, and models in their shape such as SmolLM2."""

from setpoint_engine.model.architecture import Architecture


class Config(Architecture):
    pass
