"""Answers in the twin's place, so that a short soak waits on neither a search nor a quiet machine.

It says that the most sequences are best. Trials, leases, the guard and the status stay real.
"""

from setpoint_engine.core.knobs import Knob
from setpoint_tuner.deciding import agenda
from setpoint_tuner.deciding.promotion import Comparison, Findings, Review


def find(question):
    best = question.present.updated({Knob.SEQUENCES: int(question.policy.clamp(Knob.SEQUENCES, 1024))})
    return Findings([], None if best == question.present else best)


def review(question):
    return Review(Comparison(gain=2, lower_bound=2, capacity=1, from_none=False), slower_by=1)


def install():
    agenda.find, agenda.review = find, review
