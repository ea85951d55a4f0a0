"""What the engine does on a GPU, with the CPU standing in for it."""

import pytest
import torch

from setpoint_engine.core.config import Preemption
from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Capacity, Knob
from setpoint_engine.core.speculation import Method, Speculation
from setpoint_engine.kernels.device import Device, Usage
from setpoint_engine.model.loading import model as loading
from setpoint_engine.model.memory import device_sizing
from testkit.engines.checkpoints import write_checkpoint
from testkit.engines.serving import Http, generate, make_engine, output_of, run_until_idle, submit
from testkit.processes import running

MIB = 1 << 20
REQUESTS = [
    {"prompt": list(range(3, 14)), "max_tokens": 4, "echo": True, "logprobs": 1},
    {"prompt": [7, 8], "max_tokens": 5, "temperature": 1, "top_p": 0.9, "seed": 3},
    {"prompt": [9] * 5, "max_tokens": 3, "repetition_penalty": 1.5},
]


class BusyDevice(Device):
    """Another process has a quarter of its 4 GiB, and each measured step peaks at 8 MiB."""

    has_own_memory = True

    def usage(self):
        return Usage(total=4096 * MIB, free=2048 * MIB, held=1024 * MIB, peak=8 * MIB)


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("one-layer"), num_hidden_layers=1, num_attention_heads=2)


def interpreted(model, **settings):
    return make_engine(model, kernels="triton", seqs=4, capacity=Capacity(4), max_model_len=16, **settings)


@pytest.mark.slow
def test_setpoint_serve_on_interpreted_kernels_gives_the_references_tokens(tiny_model):
    reference = make_engine(tiny_model, kernels="reference")
    (expected,), _ = generate(reference, [{"prompt": "Hello", "max_tokens": 6}])
    with running("serve", tiny_model, "--kernels", "triton", env={"TRITON_INTERPRET": "1"}) as engine:
        answer = Http(engine.url).complete(max_tokens=6, ignore_eos=True).json
        assert answer["choices"][0]["text"] == reference.model.tokenizer.decode(
            expected, skip_special_tokens=True
        )
        assert "on the CPU. Kernels: triton (interpreted)" in engine.log


def test_graphs_slabs_and_swap_give_the_references_tokens(one_layer):
    engine = interpreted(one_layer, block_size=2, max_blocks=11, preemption=Preemption.SWAP)
    tokens, steps = generate(engine, REQUESTS)
    assert tokens == generate(make_engine(one_layer, kernels="reference"), REQUESTS)[0]
    assert any(step.preemptions for step in steps) and not any(step.recomputed_tokens for step in steps)
    assert engine.model.decoder.graphs.replays >= 3


def test_the_pool_is_what_the_measured_weights_and_step_leave(one_layer, monkeypatch):
    expected, _ = generate(make_engine(one_layer), REQUESTS[1:2])
    monkeypatch.setattr(loading, "Device", BusyDevice)
    monkeypatch.setattr(device_sizing, "PROBE_TOKENS", 10)
    with pytest.raises(SettingError, match=r"only 3072 of the GPU's 4096 MiB are free: use at most 0.75"):
        interpreted(one_layer, budget=8)

    engine = interpreted(one_layer, budget=8, memory=0.5, block_size=1024)
    pool, knobs = engine.steps.runner.cache, engine.knobs.current
    # Of 2,048 MiB: the weights, sampling's peak and a slab, and 1 MiB for each token of the budget.
    assert pool.capacity * pool.tensor.nbytes / MIB == pytest.approx(2048 - 1024 - 10 - 512 - 8, rel=0.01)
    for share, message in ((0.8, "use at most 0.75"), (0.3, "leaves no KV cache")):
        with pytest.raises(SettingError, match=message):
            engine.knobs.set(knobs.updated({Knob.MEMORY: share}))

    graphs, (generation,) = engine.model.decoder.graphs, submit(engine, **REQUESTS[1])
    sizes = []
    for share in (0.7, 0.4):
        engine.knobs.set(knobs.updated({Knob.MEMORY: share}))
        engine.steps.turn()
        sizes.append(pool.capacity * pool.tensor.nbytes / MIB)
    run_until_idle(engine)
    assert sizes[0] > 1300 and sizes[1] < 512
    assert engine.model.decoder.graphs is graphs
    assert [output_of(generation)] == expected


def limit_rows(engine, method, most):
    decoder = engine.model.decoder
    run = getattr(decoder, method)

    def limited(rows, *rest):
        result = run(rows, *rest)  # first, so that it fails with its work half done
        if len(result) > most:
            raise torch.OutOfMemoryError
        return result

    setattr(decoder, method, limited)


@pytest.mark.parametrize(
    ("build", "method"), [(make_engine, "forward"), (make_engine, "logits"), (interpreted, "logits")]
)
def test_a_step_that_runs_out_of_memory_is_run_in_parts_and_reported(one_layer, build, method):
    def run(engine):
        generations = [submit(engine, **fields)[0] for fields in REQUESTS]
        flags = [step.out_of_memory for step in run_until_idle(engine)]
        return list(map(output_of, generations)), [t.id for t in generations[0].sampler.prompt_scores], flags

    *expected, flags = run(make_engine(one_layer))
    assert not any(flags)
    engine = build(one_layer)
    limit_rows(engine, method, 2)
    assert run(engine) == (*expected, [True, True, True, False, False])


def test_with_no_room_for_one_token_the_step_fails(one_layer):
    engine = make_engine(one_layer)
    limit_rows(engine, "forward", 0)
    with pytest.raises(torch.OutOfMemoryError, match="even one token"):
        generate(engine, REQUESTS)


def test_a_pool_that_could_not_grow_is_scheduled_as_it_is_and_reported(one_layer):
    engine = interpreted(one_layer)
    engine.steps.runner.cache.resize = lambda blocks: 3
    engine.steps.set_knobs(engine.knobs.current, 1)
    _, steps = generate(engine, [{"prompt": [3], "max_tokens": 1}])
    assert engine.steps.scheduler.kv.pool.limit == 3 and steps[0].out_of_memory


def test_a_model_that_leaves_no_room_is_refused_with_what_to_do(one_layer, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Device, "capture", full)
    with pytest.raises(
        SettingError, match="doesn't fit in the GPU's free memory: raise --tensor-parallel-size"
    ):
        interpreted(one_layer)


def test_a_step_is_launched_before_the_last_ones_output_is_read_and_no_ending_changes(one_layer):
    def run(engine):
        stops = ({}, {"stop_token_ids": [expected[1]]}, {"n": 2}, {})
        requests = [each for fields in stops for each in submit(engine, **REQUESTS[1] | fields)]
        first = engine.steps.turn()
        computed = requests[0].request.computed
        engine.steps.abort([requests[-1].request.id])
        run_until_idle(engine)
        assert engine.steps.scheduler.kv.pool.used == 0 and {len(first.deltas), first.step.sampled} == {4}
        return computed, list(map(output_of, requests))

    (expected,), _ = generate(make_engine(one_layer), REQUESTS[1:2])
    (ahead, overlapped), (behind, plain) = run(interpreted(one_layer)), run(make_engine(one_layer, seqs=4))
    assert ahead == behind + 1
    assert overlapped == plain and plain[:2] == [expected, expected[:2]] and len(plain[-1]) == 1


def test_drafts_are_checked_on_the_device_and_a_draft_model_is_refused(one_layer):
    requests = [
        REQUESTS[1] | {"prompt": [5, 6, 5, 5, 6, 6], "logit_bias": {"5": 20, "6": 20}, "max_tokens": 8}
    ]
    tokens, steps = generate(interpreted(one_layer, speculation=Speculation(Method.NGRAM)), requests)
    assert tokens == generate(make_engine(one_layer), requests)[0] and len(steps) < 8
    with pytest.raises(SettingError, match="can't run beside the triton kernels: use method ngram"):
        interpreted(one_layer, speculation=Speculation(Method.DRAFT, str(one_layer)))
