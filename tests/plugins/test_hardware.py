"""What the plugin says of a model and a GPU. The platform is a fake, since no GPU is at hand."""

import sys
from types import SimpleNamespace as Fields

import pytest
from transformers import GptOssConfig

from setpoint_tuner.estimating.prior import prior_for
from setpoint_vllm.hardware import hardware_of
from testkit.scenarios.models import CONFIGS, estimated


@pytest.mark.parametrize("is_eager", [False, True])
def test_the_tuner_can_estimate_from_it(is_eager, monkeypatch):
    platform = Fields(is_cuda=lambda: True, get_device_name=lambda: "NVIDIA H200")
    monkeypatch.setitem(sys.modules, "vllm.platforms", Fields(current_platform=platform))
    shape = GptOssConfig(**CONFIGS["gpt-oss-120b"])
    config = Fields(
        model_config=Fields(hf_text_config=shape, quantization="mxfp4", enforce_eager=is_eager),
        parallel_config=Fields(tensor_parallel_size=2, pipeline_parallel_size=1, data_parallel_size=1),
        cache_config=Fields(cache_dtype="auto"),
        speculative_config=None,
    )
    assert prior_for(hardware_of(config)) == (None if is_eager else estimated("gpt-oss-120b-2xh200").cost)
