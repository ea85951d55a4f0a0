"""Answers in the twin's place, so that a short soak waits on neither a search nor a quiet machine.

It says that the most sequences are best. Trials, leases, the guard and the status stay real.
"""

from setpoint_engine.core.knobs import Knob
from setpoint_tuner.deciding import promotion
from setpoint_tuner.deciding.promotion import Comparison, Findings, Review
from setpoint_tuner.forecast import Check, Figures, Prediction, Range
from setpoint_tuner.slo import Target

_DOUBLE = Range(mean=2, low=2, high=2)


def score(*arguments):
    return Check(time=arguments[-1], target=Target.LATENCY, predicted=1, measured=1)


def find(question):
    present = question.state.knobs
    best = present.updated({Knob.SEQUENCES: int(question.policy.clamp(Knob.SEQUENCES, 1024))})
    targets = list(question.policy.slo.targets)  # the soak's lower classes miss theirs at any knobs
    figures = Figures(tokens_per_second=question.load)
    prediction = Prediction(gain=2, capacity=2 * question.load, at_this_load=figures, leaves_out=targets)
    return Findings(targets) if best == present else Findings(targets, best, prediction)


def review(question):
    return Review(Comparison(_DOUBLE, True, _DOUBLE, False), 1, question.check, question.fit)


def install():
    promotion.score, promotion.find, promotion.review = score, find, review
