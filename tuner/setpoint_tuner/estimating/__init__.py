"""Estimates what a model costs on a GPU under vLLM, from its config.json and with no hardware."""

from enum import StrEnum


class EstimateError(ValueError):
    pass


class Precision(StrEnum):
    BFLOAT16 = "bfloat16"  # and float16, which costs the same
    FP8 = "fp8"
    NVFP4 = "nvfp4"
    MXFP4 = "mxfp4"  # of the experts alone, with 16-bit arithmetic

    @property
    def bytes(self) -> float:
        """Of one value, with its share of a block's scale."""
        return {"bfloat16": 2, "fp8": 1, "nvfp4": 1 / 2 + 1 / 16, "mxfp4": 1 / 2 + 1 / 32}[self]
