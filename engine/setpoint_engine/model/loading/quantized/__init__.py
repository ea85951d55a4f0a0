"""Checkpoints whose weights are quantized. Each format turns its own packing into one type, `Quantized`."""

from typing import Any

from setpoint_engine.model.loading.quantized.awq import Awq
from setpoint_engine.model.loading.quantized.compressed_tensors import CompressedTensors
from setpoint_engine.model.loading.quantized.format import QuantizedFormat
from setpoint_engine.model.loading.quantized.fp8 import Fp8
from setpoint_engine.model.loading.quantized.gptq import Gptq
from setpoint_engine.model.refusal import read_fields, unsupported

_BY_METHOD: dict[str, type[QuantizedFormat]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
}


def find_format(config: dict[str, Any] | None) -> QuantizedFormat | None:
    if not config:
        return None
    where = "config.json: quantization_config"
    if not (kind := _BY_METHOD.get(str(method := config.get("quant_method")))):
        raise unsupported(
            f"{where}: quant_method {method!r} is not supported; these are: {', '.join(_BY_METHOD)}"
        )
    return read_fields(kind, config, where)
