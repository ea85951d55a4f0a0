"""An LLMTuner on two real vLLMs behind nginx, from flags that let each run one request at a time.

It checks the verdict, the capacity and the tuning, with no restart and no lost request. Then nginx limits
connections, and the verdict must not be met while clients miss. Last, the tuner goes, and the flags are back.
"""

import argparse
import math
import os
import signal
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import yaml

from benchmarks.tuning.rig import lone_client, serve_users
from setpoint_operator.local.store import Store
from setpoint_operator.status import TunerStatus
from setpoint_tuner.mixes import SyntheticMix, between
from setpoint_tuner.slo import Slo, Target, Verdict
from testkit import hardware
from testkit.cluster import theirs
from testkit.cluster.chart import installed
from testkit.cluster.custom_kinds import install_custom_kinds
from testkit.engines.nginx import nginx
from testkit.engines.serving import Http
from testkit.engines.vllm import VLLM, fast_dtype, serving_variables
from testkit.manifests import tuner
from testkit.processes import ADMIN_TOKEN, REAL_MODEL, SETPOINT, running, wait_for
from testkit.traffic import describe, is_within, say

MIX, PROMPT, OUTPUT = SyntheticMix(between(4, 12), between(6, 18)), 8, 12
FLAGS = ["--enforce-eager", f"--dtype={fast_dtype()}", "--max-model-len=512", "--max-num-active-seqs=1"]
LOAD, TARGET = 0.85, 1.5  # of what the flags can serve, and in times a lone answer
LONGEST_SECONDS = 900


class Here:
    def __init__(self, folder, stack, model):
        self._folder, self._stack, self._up = folder, stack, None
        command, cores = (
            [*SETPOINT, "attach", "--", VLLM, "serve", model, "--host=127.0.0.1"],
            os.sched_getaffinity(0),
        )
        self._engines = [
            stack.enter_context(running(*FLAGS, command=command, env=_on_one_core(core), ready=False))
            for core in sorted(cores)[:2]
        ]
        self.urls, self.token = [each.url for each in self._engines], ADMIN_TOKEN
        for each in self._engines:
            each.wait_until_ready(path="/health")

    def attach(self, _kind, **spec):
        (path := self._folder / "tuner.yaml").write_text(yaml.safe_dump(tuner(endpoints=self.urls, **spec)))
        arguments = ("up", path, "--state-dir", self._folder)
        self._up = self._up or self._stack.enter_context(running(*arguments, ready=False, echo=True))

    def status(self):
        return saved.status if (saved := Store(self._folder).load(theirs.NAME)) else TunerStatus()

    def detach(self):
        self._up.process.send_signal(signal.SIGINT)
        self._up.process.wait()

    def processes(self):
        return [each.process.poll() or each.process.pid for each in self._engines]


class OnCluster:
    def __init__(self, folder, stack, model):
        cluster = self._cluster = stack.enter_context(installed(folder))
        install_custom_kinds(cluster)
        workload = theirs.deployment("vllm", ["serve", model, *FLAGS], _on_one_core("nobind"), replicas=0)
        cluster.apply(workload, theirs.pool())
        theirs.apply_as_the_docs_say(cluster, theirs.attached([workload]))
        cluster.kubectl("scale", "deployment", theirs.NAME, "--replicas=2")
        self.urls = cluster.until(lambda: theirs.urls(cluster)[1:] and theirs.urls(cluster), "two ready pods")
        # A node would give each pod its own core. Unbound, both workers may spin on the same one.
        for pid, core in zip(self.processes(), sorted(os.sched_getaffinity(0)), strict=False):
            _confine(psutil.Process(pid), core)

    @property
    def token(self):
        return (self._cluster.node.live(theirs.NAME)[0].volume("setpoint") / "token").read_text()

    def attach(self, kind, **spec):
        self._cluster.apply(tuner(targetRef={"kind": kind, "name": theirs.NAME}, **spec))

    def status(self):
        return theirs.tuner_status(self._cluster)

    def detach(self):
        self._cluster.kubectl("delete", "llmt", theirs.NAME)

    def processes(self):
        return [each.process.pid for each in self._cluster.node.live(theirs.NAME)]


class Clients:
    def __init__(self, url, where, slo, seed):
        self.url, self._where, self._slo, self._seed = url, where, slo, seed

    def send(self, rate, until):
        """`until` is given the status, and the requests of the last minute that have ended."""
        deadline, self._seed = time.monotonic() + LONGEST_SECONDS, self._seed + 1000

        def is_over(samples):
            lately = [each for each in samples if each.ended and each.sent > time.monotonic() - 60]
            assert time.monotonic() < deadline, self._where.status()
            return (status := self._where.status()).tuning and until(status, lately)

        samples = serve_users(self, MIX, rate, self._seed, is_over)
        say(f"Clients got {describe(samples, self._slo)}.")
        return samples


def _on_one_core(core):
    return serving_variables() | {
        "VLLM_CPU_OMP_THREADS_BIND": str(core),
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
    }


def _confine(leader, core):
    for process in (leader, *leader.children(recursive=True)):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, {core})


def _knobs(where):
    return [Http(url).call("GET", "/admin/knobs", token=where.token).json["maxNumSeqs"] for url in where.urls]


def tune(where, clients, kind, rate, targets):
    where.attach(kind, slo=targets)
    samples = clients.send(rate, lambda status, _: status.tuning.recommendation)
    status = where.status()
    say(f"{kind}: {status.slo.verdict}, {status.wanted_replicas} wanted. {status.tuning.patch}")
    assert _knobs(where) == [1, 1]
    where.attach(kind, slo=targets, tuning={"mode": "Apply"})
    samples += clients.send(
        rate,
        lambda status, _: (
            status.tuning.knobs.max_num_seqs > 1 and status.slo.verdict is Verdict.MET and status.headroom
        ),
    )
    status = where.status()
    say(f"{kind}: met at {status.tuning.knobs}, for {status.tuning.forecast.capacity_range} tokens/s.")
    assert not any(each.error for each in samples)


def limit_upstream(where, clients, rate, slo):
    began, looks = time.monotonic(), []

    def look(status, lately):
        if lately and not is_within(lately, slo):
            looks.append((time.monotonic() - began, status.slo.verdict))
        return time.monotonic() > began + 75

    clients.send(rate, look)
    met = [moment for moment, verdict in looks if verdict is Verdict.MET]
    say(f"Missed from {looks[0][0]:.0f} s, and it was last met at {max(met, default=math.nan):.0f} s.")
    say(where.status().condition("SLOMet").message)
    assert max(met, default=0) < looks[0][0] + 30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", choices=["local", "cluster"], default="local")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    is_local = args.on == "local"
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        where = (Here if is_local else OnCluster)(folder := Path(name), stack, args.model)
        first_token, gap = lone_client(where.urls[0], PROMPT)
        answer, processes = first_token + (OUTPUT - 1) * gap, where.processes()
        rate, slo = 2 * LOAD / answer, Slo(95, {Target.FIRST_TOKEN: round(TARGET * answer, 2)})
        targets = {name.value: f"{limit}s" for name, limit in slo.targets.items()}
        say(f"{hardware.describe()}; {args.model}; {rate:.2f} requests a second, for p95 {targets}")
        for kind in ["endpoints"] if is_local else ["Deployment", "InferencePool"]:
            with nginx(folder, where.urls) as url:
                tune(where, Clients(url, where, slo, args.seed), kind, rate, targets)
            if is_local:
                with nginx(folder, where.urls, most_each=2) as url:
                    limit_upstream(where, Clients(url, where, slo, args.seed), 1.5 * rate, slo)
            where.detach()
            wait_for(lambda: _knobs(where) == [1, 1], "the engines' own flags", seconds=10)
        assert where.processes() == processes
    say("No request was lost while it tuned, no engine restarted, and both are back at their own flags.")


if __name__ == "__main__":
    main()
