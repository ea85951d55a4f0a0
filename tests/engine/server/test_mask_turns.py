"""A grammar that is costly to follow takes its share of the steps, or else its request ends."""

from setpoint_engine.core.request import Request
from setpoint_engine.model.grammar.effort import SHARE, Effort
from setpoint_engine.server.mask_turns import MaskTurns
from testkit.engines.serving import serving

STEP_SECONDS, MASK_SECONDS = 0.01, 0.008


def decoding(count):
    requests = [Request(index, [1], 1000, computed=1) for index in range(count)]
    for request in requests:
        request.tokens.append(1)
    return requests


def run(costly, others, steps=400):
    """The time that each step took, and the tokens that each costly choice got."""
    turns, effort, now, seconds, tokens = MaskTurns(), Effort(), 0.0, [], dict.fromkeys(costly, 0)
    turns.efforts = dict.fromkeys(costly, effort)
    for step in range(1, steps):
        turns.assign([*costly, *others], now)
        turns.fill_idle_step([*costly, *others], now)
        seated = [each for each in costly if not each.sits_out]
        for request in seated:
            effort.spend(MASK_SECONDS, MASK_SECONDS)
            request.last_step, tokens[request] = step, tokens[request] + 1
        seconds.append(STEP_SECONDS + MASK_SECONDS * len(seated))
        now += seconds[-1]
    assert not effort.is_too_great
    return seconds, list(tokens.values())


def test_beside_others_costly_choices_take_turns_within_their_share():
    seconds, tokens = run(decoding(8), decoding(1))
    assert max(seconds[1:]) == STEP_SECONDS + MASK_SECONDS
    assert SHARE / 2 < sum(tokens) * MASK_SECONDS / sum(seconds) < 1.1 * SHARE
    assert max(tokens) - min(tokens) <= 1


def test_alone_they_never_all_sit_out():
    seconds, _ = run(decoding(8), [])
    assert min(seconds) > STEP_SECONDS


def test_an_ambiguous_grammar_ends_its_own_request(tiny_model):
    ambiguous = {"grammar": 'root ::= x "."\nx ::= x x | "a" | x x x'}
    with serving(tiny_model) as server:
        (dot,) = server.engine.model.tokenizer.encode(".", add_special_tokens=False)
        fields = {"prompt": "a", "n": 2, "max_tokens": 400, "logit_bias": {dot: -100}}
        response = server.complete(structured_outputs=ambiguous, **fields)
        assert (response.status, "take too long to check" in response.text) == (400, True), response.text
        assert server.complete(prompt="a").status == 200
