"""Mistral: every layer may have a sliding window."""

from pydantic import PositiveInt

from setpoint_engine.model.architecture import Architecture


class Config(Architecture):
    sliding_window: PositiveInt | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window
