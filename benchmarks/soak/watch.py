"""Looks at a deployment from outside, and writes what it sees into the history."""

import json
import os
import re
import signal
import threading
import time
import traceback
import urllib.request
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families
from pydantic.alias_generators import to_camel

from benchmarks.soak.history import EngineLook, Level, StatusLook
from testkit.background import in_background
from testkit.processes import wait_for

UNREACHABLE = (OSError, HTTPException)
_ENGINE_METRICS = ("vllm:kv_cache_usage_perc", "vllm:spec_decode_num_accepted_tokens_total")
_NO_RECORDS = "steps=1e15&requests=1e15"


def fetch(url, token="", seconds=1):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    with urllib.request.urlopen(request, timeout=seconds) as reply:
        return reply.read().decode()


def metric(url, name):
    families = text_string_to_metric_families(fetch(f"{url}/metrics", seconds=10))
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def private_mebibytes(process):
    memory = process.memory_info()  # less what files back, which the kernel may drop and read again
    return (memory.rss - memory.shared) / 2**20


def cache_mebibytes(engine):
    """The KV pages that its prefix cache holds: those of its largest mapping that refuses huge pages."""
    smaps = Path(f"/proc/{engine.pid}/smaps").read_text()
    mappings = re.findall(
        r"^Size: +(\d+).*?^Rss: +(\d+).*?^VmFlags:([^\n]*)", smaps, re.DOTALL | re.MULTILINE
    )
    refusing = [(int(size), int(rss)) for size, rss, flags in mappings if "nh" in flags.split()]
    _, resident = max(refusing, default=(0, 0))
    return resident / 2**10


class Watch:
    def __init__(self, site, history):
        self.processes = set()  # all that the deployment has ever run
        self._site, self._history = site, history
        self._lock = threading.Lock()
        self._gateway, self._cursor = None, 0

    @contextmanager
    def running(self):
        def keep_looking(stop):
            try:
                while not stop.wait(1):
                    self.look()
            except Exception:  # or the soak would pass for want of looking
                self._history.stuck = traceback.format_exc()

        with in_background(keep_looking):
            yield self

    def look(self):
        with self._lock:
            members = self._site.members()
            for member in members:
                self.processes.add(member.process)
                with suppress(psutil.NoSuchProcess):
                    self.processes.update(member.process.children(recursive=True))
                with suppress(*UNREACHABLE):
                    if member.role == "engine":
                        self._look_at_engine(member.url)
                    elif member.role == "gateway":
                        self._read_outcomes(member.url)
            with suppress(*UNREACHABLE):
                if tuning := self._site.resource()["status"].get("tuning"):
                    self._history.statuses.append(StatusLook(time.monotonic(), tuning))

    def levels(self):
        return [self._level(member) for member in self._site.members()]

    def _look_at_engine(self, url):
        asked = time.monotonic()
        report = json.loads(fetch(f"{url}/admin/records?{_NO_RECORDS}", self._site.token()))
        knobs = {to_camel(name): value for name, value in report["knobs"].items() if value is not None}
        self._history.engines.append(EngineLook(asked, url, knobs, report["lease"]))

    def _read_outcomes(self, url):
        page = json.loads(fetch(f"{url}/admin/outcomes?cursor={self._cursor}", self._site.token()))
        is_same = page["instance"] == self._gateway
        self._gateway, self._cursor = page["instance"], page["cursor"] if is_same else 0
        self._history.engine_of |= {
            each["id"]: each["engine"] for each in page["ended"] if each["ending"] != "ok"
        }

    def _level(self, member):
        process, answer = member.process, Path(os.environ["SOAK_TASKS"], str(member.process.pid))
        answer.write_text("")
        process.send_signal(signal.SIGUSR2)
        tasks = int(wait_for(answer.read_text, f"the {member.role} to count its tasks", seconds=10))
        engines_own = [metric(member.url, name) for name in _ENGINE_METRICS if member.role == "engine"]
        cache = cache_mebibytes(process) if engines_own else 0
        held = (private_mebibytes(process) - cache, process.num_fds(), process.num_threads(), tasks)
        return Level(member.role, *held, *engines_own, cache_mebibytes=cache)
