"""One operator, 20 and then 200 resources, on a real control plane. The pods are stand-ins.

Two more resources are broken: one's engine crashes, and one's accepts connections and never answers.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.operator_load.pods import AGEING_SECONDS, CRASHES, HANGS
from setpoint_operator.control.loop import PASS_SECONDS
from testkit.cluster.control_plane import control_plane
from testkit.cluster.process_node import register_node
from testkit.manifests import resource
from testkit.processes import ROOT, kill_tree, running, status_of, wait_for

RESOURCES = "/apis/setpoint.dev/v1alpha1/namespaces/default/llmdeployments"
SPEC = {"model": "stand-in", "slo": {"timeToFirstToken": "2s", "interTokenLatency": "200ms"}}


@dataclass
class Run:
    seconds_to_ready: float
    start_cpu_seconds: float
    steady_cores: float
    peak_megabytes: float
    worker_megabytes: list[float]
    measured: int  # resources whose status shows the records of their pods
    trials: int
    passes: int
    late_passes: int
    lateness_bound: float


def peak_megabytes(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def lateness(url):
    """Passes by the most that they were late, cumulatively."""
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
        samples = next(
            each for each in families if each.name == "setpoint_operator_pass_lateness_seconds"
        ).samples
    return {float(sample.labels["le"]): int(sample.value) for sample in samples if "le" in sample.labels}


def start_operator(stack, plane):
    """Under the chart's own ServiceAccount, and with a Lease."""
    plane.run(
        "helm",
        "install",
        "setpoint",
        ROOT / "charts/setpoint",
        "--set=replicas=0,image=unused",
        "--wait=legacy",
    )
    path = "/api/v1/namespaces/default/serviceaccounts/setpoint-operator/token"
    token = plane.call("POST", path, {"spec": {}})["status"]["token"]
    env = {"KUBECONFIG": str(plane.write_kubeconfig(plane.folder / "operator.json", token))}
    flags = "--own-namespace=default", "--lease=setpoint-operator"
    operator = stack.enter_context(running("operator", *flags, env=env, ready=False))
    wait_for(
        lambda: "Watching LLMDeployments" in operator.log and status_of(f"{operator.url}/health"),
        lambda: operator.log,
    )
    return operator


def measure(count, options):
    with ExitStack() as stack:
        plane = stack.enter_context(control_plane(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        register_node(plane, cpu="1000", memory="1Ti", pods="1000")
        pods = [sys.executable, "-m", "benchmarks.operator_load.pods", str(options.history)]
        node = subprocess.Popen(pods, env=os.environ | {"KUBECONFIG": str(plane.kubeconfig)})
        stack.callback(kill_tree, node)
        operator = start_operator(stack, plane)
        process = psutil.Process(operator.process.pid)

        def having(kind):
            listed = plane.get(f"{RESOURCES}?resourceVersion=0")["items"]
            return sum(
                (condition["type"], condition["status"]) == (kind, "True")
                for each in listed
                if each["metadata"]["name"] not in (HANGS, CRASHES)
                for condition in each["status"].get("conditions", [])
            )

        began, idle_cpu = time.monotonic(), cpu_seconds(process)
        names = [HANGS, CRASHES, *(f"model-{index}" for index in range(count))]
        documents = {"apiVersion": "v1", "kind": "List", "items": [resource(name, **SPEC) for name in names]}
        plane.kubectl("create", "-f", "-", stdin=documents)
        wait_for(lambda: having("Ready") == count, lambda: operator.log[-2000:], seconds=300, every=1)
        seconds, ready_cpu = time.monotonic() - began, cpu_seconds(process)
        node.send_signal(signal.SIGUSR1)
        time.sleep(AGEING_SECONDS + 2 * PASS_SECONDS)
        aged_cpu = cpu_seconds(process)
        time.sleep(options.seconds)
        cores, buckets = (cpu_seconds(process) - aged_cpu) / options.seconds, lateness(operator.url)
        passes = max(buckets.values())
        late = [line for line in operator.log.splitlines() if " s late" in line]  # each by its own interval
        print(*late, sep="\n")
        return Run(
            seconds_to_ready=seconds,
            start_cpu_seconds=ready_cpu - idle_cpu,
            steady_cores=cores,
            peak_megabytes=peak_megabytes(process),
            worker_megabytes=[
                peak_megabytes(each) for each in process.children() if "spawn_main" in str(each.cmdline())
            ],
            measured=having("SLOMet"),
            trials=sum(each["status"]["tuning"]["trialsRun"] for each in plane.get(RESOURCES)["items"]),
            passes=passes,
            late_passes=len(late),
            lateness_bound=min(bound for bound, within in buckets.items() if within == passes),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resources", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=20, help="how long to watch once all are ready")
    parser.add_argument(
        "--history", type=float, default=600, help="seconds of past records that pods are given"
    )
    options = parser.parse_args()
    count = options.resources
    few, many = measure(count // 10, options), measure(count, options)

    print(f"{os.cpu_count()} CPUs, shared with the control plane. Each stand-in serves a request a second.")
    for size, run in ((count // 10, few), (count, many)):
        print(
            f"{size:4} resources: ready in {run.seconds_to_ready:.0f} s",
            f"for {run.start_cpu_seconds:.1f} CPU s, then {run.steady_cores:.2f} cores;",
            f"{run.peak_megabytes:.0f} MB; no pass over {run.lateness_bound:g} s late",
        )
    growth, workers = many.steady_cores / few.steady_cores, many.worker_megabytes
    checks = [
        (f"all ready in {many.seconds_to_ready:.0f} s", "at most 60", many.seconds_to_ready <= 60),
        (f"{many.measured} report their SLO as met", f"all {count}", many.measured == count),
        (f"{many.trials} trials ran", "some, so that there are guards to be late", many.trials > 0),
        (f"the operator peaks at {many.peak_megabytes:.0f} MB", "under 300", many.peak_megabytes < 300),
        (f"10 times the resources take {growth:.1f} times the CPU", "at most 12", growth <= 12),
        (
            f"{many.late_passes} of {many.passes} passes are over an interval late",
            "none",
            not many.late_passes,
        ),
        (
            f"{len(workers)} search worker, at {max(workers, default=0):.0f} MB",
            "1, within the chart's 256 MiB",
            len(workers) == 1 and workers[0] < 268,
        ),
    ]
    for figure, target, is_met in checks:
        print(f"{'ok  ' if is_met else 'MISS'} {figure} (target: {target})")
    return not all(is_met for _, _, is_met in checks)


if __name__ == "__main__":
    sys.exit(main())
