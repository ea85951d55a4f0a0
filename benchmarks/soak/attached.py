"""Someone else's engine beside the soak's own, under load and under an LLMTuner."""

import json
from contextlib import contextmanager

from benchmarks.soak.load import MODEL, Load
from benchmarks.soak.watch import fetch
from testkit.cluster import theirs
from testkit.manifests import tuner

_FLAGS = (
    "--max-num-seqs=1",
    "--max-num-batched-tokens=64",
    "--max-model-len=1024",
    f"--memory-limit={2**30}",
)


class AttachedEngine:
    def __init__(self, cluster):
        self._cluster, (self.url,) = cluster, theirs.urls(cluster)
        (self.pod,) = cluster.node.live(theirs.NAME)
        self._token = (self.pod.volume("setpoint") / "token").read_text()

    def report(self):
        return json.loads(fetch(f"{self.url}/admin/records?steps=1e15&requests=1e15", self._token))

    def status(self):
        return theirs.tuner_status(self._cluster)

    def is_tuned(self):
        return not (report := self.report())["lease"] and report["knobs"]["max_num_seqs"] > 1


@contextmanager
def attached_engine(rig):
    """Its requests are judged with the rest, and no fault excuses one."""
    cluster, arguments = rig.site.cluster, ["serve", rig.spec["model"], f"--served-model-name={MODEL}"]
    workload = theirs.deployment("setpoint", [*arguments, *_FLAGS], replicas=0)
    _, patch = theirs.attached([workload], f"--container={theirs.CONTAINER}")
    bounds = {
        knob: each for knob, each in rig.spec["tuning"]["bounds"].items() if knob != "numSpeculativeTokens"
    }
    target = {"kind": "Deployment", "name": theirs.NAME}
    cluster.apply(
        workload, tuner(targetRef=target, slo=rig.spec["slo"], tuning={"mode": "Apply", "bounds": bounds})
    )
    theirs.apply_as_the_docs_say(cluster, [patch])
    cluster.kubectl("scale", "deployment", theirs.NAME, "--replicas=1")
    rig.until(lambda: theirs.urls(cluster), "the attached engine to start")
    engine = AttachedEngine(cluster)
    process, own_knobs = engine.pod.process, engine.report()["knobs"]
    with Load(rig.history.requests, seed=len(rig.history.faults)).running() as load:
        load.url, load.is_paused = engine.url, False
        yield engine
        cluster.kubectl("delete", "llmt", theirs.NAME)
        rig.until(lambda: engine.report()["knobs"] == own_knobs, "the attached engine's own knobs")
    assert process.poll() is None, "the attached engine restarted"
    cluster.kubectl("delete", "deployment", theirs.NAME)
    rig.until(lambda: process.poll() is not None, "the attached engine to stop")
