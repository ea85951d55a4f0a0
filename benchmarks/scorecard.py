"""Prints each figure beside its target, and exits with an error if any was missed."""

import sys

from testkit import hardware


class Scorecard:
    def __init__(self, *setup):
        self._misses = 0
        print(hardware.describe(), *setup, sep="\n", flush=True)

    def check(self, figure, target, holds):
        self._misses += not holds
        print(f"{'ok  ' if holds else 'MISS'} {figure} (target: {target})", flush=True)

    def exit(self):
        sys.exit(f"{self._misses} missed" if self._misses else 0)
