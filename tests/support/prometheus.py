"""A real Prometheus that finds pods through the API server, as the chart's PodMonitors tell it to."""

import json
import re
import subprocess
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlencode

from testkit.cluster.control_plane import TOOLS
from testkit.processes import free_port, kill_tree, status_of, wait_for


def scrape_config(monitor, kubeconfig):
    """What the Prometheus Operator would make of a PodMonitor."""
    spec, (endpoint,) = monitor["spec"], monitor["spec"]["podMetricsEndpoints"]
    selector = spec["selector"]
    labels = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    labels += [each["key"] for each in selector.get("matchExpressions", []) if each["operator"] == "Exists"]
    scope = spec.get("namespaceSelector", {"matchNames": [monitor["metadata"]["namespace"]]})
    discovery = {
        "role": "pod",
        "kubeconfig_file": str(kubeconfig),
        "namespaces": {"names": scope.get("matchNames", [])},
        "selectors": [{"role": "pod", "label": ",".join(labels)}],
    }
    port = ["__meta_kubernetes_pod_container_port_name"]
    relabelings = [
        {"action": "keep", "source_labels": port, "regex": endpoint["port"]},
        {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        {"source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod"},
        *(
            {
                re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", key): value
                for key, value in rule.items()
            }
            for rule in endpoint.get("relabelings", [])
        ),
    ]
    return {
        "job_name": monitor["metadata"]["name"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": relabelings,
    }


@contextmanager
def prometheus(folder, monitors, kubeconfig):
    """Yields a function that runs a query."""
    config, address = folder / "prometheus.json", f"127.0.0.1:{free_port()}"
    jobs = [scrape_config(monitor, kubeconfig) for monitor in monitors]
    config.write_text(json.dumps({"global": {"scrape_interval": "2s"}, "scrape_configs": jobs}))
    flags = [
        f"--config.file={config}",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
    ]
    with (folder / "prometheus.log").open("w") as log:
        process = subprocess.Popen([TOOLS / "prometheus", *flags], stdout=log, stderr=log)

    def query(expression):
        with urllib.request.urlopen(
            f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
        ) as reply:
            return json.load(reply)["data"]["result"]

    try:
        wait_for(lambda: status_of(f"http://{address}/-/ready") == 200, (folder / "prometheus.log").read_text)
        yield query
    finally:
        kill_tree(process)
