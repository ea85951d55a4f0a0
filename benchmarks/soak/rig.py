"""A deployment under load and under watch, and the states that a soak waits for it to reach."""

import json
import os
import threading
import time
from contextlib import suppress
from subprocess import PIPE, Popen

import psutil

from benchmarks.soak import judge
from benchmarks.soak.load import key_of
from benchmarks.soak.watch import UNREACHABLE, fetch
from testkit.processes import SETPOINT, wait_for

INTERRUPTED = threading.Event()
_PATIENCE_SECONDS = 600
_IDLE_SECONDS = 6  # by then the gateway has closed its idle connections to engines
_LEVEL_SECONDS = 30


class Rig:
    def __init__(self, site, spec, load, watch, history):
        self.site, self.spec, self.load, self.watch, self.history = site, spec, load, watch, history
        self.weight = 2  # the first tenant's
        self.tokens_audited = 0

    def members(self, role):
        return [member for member in self.site.members() if member.role == role]

    def pause(self, seconds):
        if INTERRUPTED.wait(max(0, seconds)):
            raise RuntimeError("the soak was interrupted")

    def until(self, probe, what):
        def attempt():
            self.pause(0)
            with suppress(*UNREACHABLE, psutil.NoSuchProcess):
                return probe()

        return wait_for(attempt, what, seconds=_PATIENCE_SECONDS, every=0.5)

    def edit(self, **sections):
        for name, value in sections.items():
            if isinstance(value, dict):  # as in a merge patch, None removes a field
                value = {k: v for k, v in (self.spec.get(name, {}) | value).items() if v is not None}
            self.spec = self.spec | {name: value}
        self.site.apply(self.spec, self.weight)
        self.until(lambda: self.site.has_seen_spec(self.site.resource()), "the edit to be seen")

    def undo_tuning(self):
        """Only a change to a knob in the spec replaces its promoted value, so it takes turns."""
        self.edit(engine={"maxNumSeqs": 3 - self.spec["engine"]["maxNumSeqs"]})

    def await_operator(self):
        """The status outlives an operator, so only its answer to an edit shows that one is at work."""
        self.edit(pricePerHour=self.spec.get("pricePerHour", 0) + 1)

    def canary(self, **engine):
        """Changes these fields by way of a canary, and gives its verdict."""

        def verdicts():
            return self.site.resource()["status"].get("rollout", {}).get("history") or []

        before = verdicts()
        self.edit(engine=engine, rollout={"canary": {"percent": 50, "minDuration": "5s"}})
        self.until(lambda: verdicts() != before, "a canary's verdict")
        self.history.canaries.append(verdict := verdicts()[-1]["result"])
        return verdict

    def models(self):
        listing = json.loads(fetch(f"{self.site.url}/v1/models", key_of("search"), seconds=10))
        return [each["id"] for each in listing["data"]]

    def start(self, *arguments):
        """A `setpoint` command that is pointed at this back end."""
        command, variables = [*SETPOINT, *arguments, *self.site.flags], os.environ | self.site.variables
        return Popen(command, env=variables, stdout=PIPE, stderr=PIPE, text=True)

    def audited_tokens(self):
        """The output tokens that the ledger has for that tenant."""
        output, errors = self.start("usage", "--json").communicate()
        assert output, errors
        return sum(row["outputTokens"] for row in json.loads(output)["rows"] if row["tenant"] == "audit")

    def is_serving(self):
        engines = self.members("engine")
        ready = self.site.url and self._engines_routed_to()
        is_complete = ready == len(engines) == self.spec["replicas"]
        return is_complete and all(fetch(f"{each.url}/ready", seconds=5) for each in engines)

    def _engines_routed_to(self):
        past_every_outcome = f"{self.site.url}/admin/outcomes?cursor={10**15}"
        return json.loads(fetch(past_every_outcome, self.site.token(), seconds=10))["ready_engines"]

    def recover(self):
        def is_ready():
            resource = self.site.resource()
            conditions = {each["type"]: each["status"] for each in resource["status"].get("conditions", [])}
            return conditions.get("Ready") == "True" and self.site.has_seen_spec(resource)

        self.until(lambda: self.members("operator") and is_ready() and self.is_serving(), "it to recover")
        self.load.url = self.site.url
        self.watch.look()

    def until_tuner(self, probe, what):
        self.until(probe, lambda: f"{what}: {self.history.statuses[-1].tuning}")

    def leases(self):
        began = time.monotonic()
        self.watch.look()
        return [look.lease for look in self.history.engines[-8:] if look.time >= began and look.lease]

    def is_on_trial(self):
        return bool(self.leases())

    def promotions(self):
        return sum(trial["result"] == "Promoted" for trial in judge.trials(self.history))

    def tune(self):
        before = self.promotions()
        self.until_tuner(lambda: self.promotions() > before, "a promotion")

    def rest(self):
        """Stops the load, and reads each process's levels once they have had time to fall."""
        self.load.is_paused, readings = True, self.history.levels
        self.until(lambda: not self.load.open, "requests to end")
        time.sleep(0 if readings else _IDLE_SECONDS)
        deadline, levels = time.monotonic() + _LEVEL_SECONDS, self.until(self.watch.levels, "levels")
        while judge.excess(readings[0] if readings else levels, levels) and time.monotonic() < deadline:
            time.sleep(1)
            levels = self.until(self.watch.levels, "levels")
        readings.append(levels)
        self.load.is_paused = False
