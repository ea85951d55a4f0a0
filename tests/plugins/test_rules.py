"""The plugin's rules for models and requests that need no vLLM to check."""

import json
from types import SimpleNamespace

import pytest

from setpoint_engine.core.knobs import Knobs
from setpoint_vllm.limits import Floors, Limits
from setpoint_vllm.tagging import REPEAT_TAG, Caller, with_own_media_ids


@pytest.mark.parametrize(
    ("floors", "image", "limits"),
    [
        (Floors(1, 0, 0, False, 8192), 0, Limits(8, 16, 2)),
        (Floors(5, 0, 0, False, 8192), 0, Limits(8, 40, 5)),
        (Floors(1, 544, 0, False, 8192), 0, Limits(8, 552, 544)),
        (Floors(1, 0, 512, False, 8192), 0, Limits(8, 512, 0)),
        (Floors(1, 0, 0, True, 8192), 0, Limits(8, 16, 2)),
        (Floors(1, 0, 0, True, 8192), 256, Limits(8, 265, 257)),
    ],
    ids=["plain", "drafts", "mamba", "pooling", "no-image-waits", "an-image-waits"],
)
def test_a_step_has_room_for_every_stream_and_for_one_piece_of_a_prompt(floors, image, limits):
    assert floors.limits(Knobs(4, 16, 2), 8, image) == limits


@pytest.mark.parametrize(
    ("ids", "counted"),
    [
        (["0_cmpl-a-0", "1_cmpl-a-0", "0_cmpl-a-1", "1_cmpl-a-1"], [True, False, True, False]),
        (["1_chosen-by-the-client"], [True]),
        (["a-beam-0", "a-beam-1"], [True, False]),
    ],
)
def test_each_prompt_counts_once(ids, counted):
    caller = Caller()
    requests = [SimpleNamespace(request_id=each, trace_headers=None) for each in ids]
    for request in requests:
        caller.tag(request)
    assert [REPEAT_TAG not in each.trace_headers for each in requests] == counted


@pytest.mark.parametrize(
    "spelled", [str.encode, lambda text: text.replace("uuid", "\\u0075uid").encode("utf-16")]
)
def test_a_tenant_names_only_its_own_images(spelled):
    def chat(uuid):
        parts = [{"type": "image_url", "image_url": None, "uuid": uuid}]
        return {"messages": [{"role": "user", "content": parts}], "metadata": {"uuid": "left"}}

    assert json.loads(with_own_media_ids(spelled(json.dumps(chat("cat"))), "b")) == chat("b/cat")
