"""`engine.extraArgs`: flags for vLLM, except those that a field or the operator sets."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

from pydantic import AfterValidator, Field

from setpoint_operator.spec.rules import matching

# Each with what to do instead.
OWNED_FLAGS = {
    "--model": "set spec.model",
    "--served-model-name": "set spec.servedModelName",
    "--revision": "set spec.source.revision",
    "--max-num-seqs": "set engine.maxNumSeqs, or engine.capacity",
    "--max-num-active-seqs": "set engine.maxNumSeqs",
    "--max-num-batched-tokens": "set engine.maxNumBatchedTokens, or engine.capacity",
    "--max-num-scheduled-tokens": "set engine.maxNumBatchedTokens",
    "--long-prefill-token-threshold": "set engine.chunkSize",
    "--long-prefill-token-threshold-adaptive": "the tuner moves engine.chunkSize",
    "--gpu-memory-utilization": "set engine.gpuMemoryUtilization",
    "--device-memory-utilization": "set engine.gpuMemoryUtilization",
    "--max-model-len": "set engine.maxModelLen",
    "--dtype": "set engine.dtype",
    "--tensor-parallel-size": "set engine.tensorParallelSize",
    "-tp": "set engine.tensorParallelSize",
    "--api-key": "set spec.tenants",
    "--config": "give its settings one by one",
    "--scheduler-cls": "the plugin is loaded through it",
    "--scheduling-policy": "tenants need priority, which serves equals in order of arrival",
    **dict.fromkeys(
        (
            "--host",
            "--port",
            "--uds",
            "--root-path",
            "--ssl-keyfile",
            "--ssl-certfile",
            "--grpc",
            "--headless",
        ),
        "the gateway must reach the engine, and clients reach the gateway",
    ),
    **dict.fromkeys(("--api-server-count", "-asc"), "the plugin needs a single one"),
}
_NAME = "^[^= .]*"
_NOT_YOURS = "is set by Setpoint"


def owned_flag(argument: str) -> str | None:
    """vLLM takes underscores for dashes, and any start of a long flag for the whole."""
    name = re.findall(_NAME, argument)[0].replace("_", "-")
    is_long = name.startswith("--")
    matches = (flag for flag in OWNED_FLAGS if (flag.startswith(name) if is_long else name.startswith(flag)))
    return min(matches, key=len, default=None)


def value_in(arguments: Sequence[str] | None, flag: str) -> str | None:
    """Of the last that is this flag."""
    found = None
    for argument, following in pairwise([*(arguments or ()), ""]):
        name, has_value, value = argument.partition("=")
        if name.replace("_", "-") == flag:
            found = value if has_value else following
    return found


def _check_not_owned(argument: str) -> str:
    if flag := owned_flag(argument):
        raise ValueError(f"must not be {flag}, which {_NOT_YOURS} ({OWNED_FLAGS[flag]})")
    return argument


_FLAG_CEL = f"self.find('{_NAME}')"
_NAME_CEL = f"{_FLAG_CEL}.replace('_', '-')"
_OWNED_CEL = {
    "rule": f"!{list(OWNED_FLAGS)}.exists(flag,"
    f" self.startsWith('--') ? flag.startsWith({_NAME_CEL}) : self.startsWith(flag))",
    "message": f"this flag {_NOT_YOURS}",
    "messageExpression": f"{_FLAG_CEL} + ' {_NOT_YOURS}; use the field for it'",
}
ExtraArgs = Annotated[
    list[
        Annotated[
            str,
            Field(max_length=2048, json_schema_extra={"x-kubernetes-validations": [_OWNED_CEL]}),
            matching(r"[^\x00]*", "must be text"),
            AfterValidator(_check_not_owned),
        ]
    ],
    Field(max_length=64),
]
