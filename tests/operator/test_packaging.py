"""The chart, the plain manifest, the examples and the GitOps files, with the tools that would read them."""

import json
import os
import re
import subprocess
from importlib.metadata import version

import pytest
import yaml

from scripts import crd
from scripts.generate import FILES
from setpoint_operator.control.summary import Stamp
from setpoint_operator.manifest import parse_manifests
from setpoint_operator.status import Status
from testkit.cluster.control_plane import TOOLS
from testkit.processes import ROOT

pytestmark = pytest.mark.cluster


def run(tool, *arguments, **options):
    result = subprocess.run([TOOLS / tool, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def chart(**values):
    values = {"image": "setpoint:test"} | values
    text = run(
        "helm", "template", "setpoint", ROOT / "charts/setpoint", "--values=-", input=json.dumps(values)
    )
    return list(filter(None, yaml.load_all(text, yaml.CSafeLoader)))


def one(objects, kind):
    (found,) = (each for each in objects if each["kind"] == kind)
    return found


@pytest.mark.parametrize("path", FILES)
def test_a_generated_file_is_current(path):
    assert (ROOT / path).read_text() == FILES[path](), "run `make crd`"


def test_every_field_of_the_spec_is_described():
    def undescribed(schema, path):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            yield from [f"{path}.{name}"] * (not field.get("description"))
            yield from undescribed(field, f"{path}.{name}")

    root = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert list(undescribed(root["properties"]["spec"], "spec")) == []


@pytest.mark.parametrize(
    "values", [{"engineImge": "x"}, {"searchWorkers": 0}, {"namespaces": "team"}], ids=str
)
def test_a_wrong_value_is_named(values):
    with pytest.raises(AssertionError, match=next(iter(values))):
        chart(**values)


def test_an_install_with_no_image_says_what_to_set():
    with pytest.raises(AssertionError, match="--set image="):
        run("helm", "template", "setpoint", ROOT / "charts/setpoint")


def test_a_packaged_chart_installs_the_images_that_the_release_pushes(tmp_path):
    def package(version):
        command = [ROOT / "scripts/package_chart.sh", "example.com/owner", version, tmp_path]
        return subprocess.run(command, env={"PATH": f"{TOOLS}:{os.defpath}"}, capture_output=True, text=True)

    assert "another version than 99.0.0" in package("99.0.0").stderr
    ours = version("setpoint")
    assert package(ours).returncode == 0
    objects = run("helm", "template", "setpoint", tmp_path / f"setpoint-{ours}.tgz")
    jobs = yaml.safe_load((ROOT / ".github/workflows/release.yaml").read_text())["jobs"]
    pushed = jobs["images"]["strategy"]["matrix"]["include"]
    assert set(re.findall(r"example\.com/owner/([^\"]+)", objects)) == {
        f"{each['name']}:{ours}" for each in pushed
    }
    assert all(f" AS {each['target']}\n" in (ROOT / "Dockerfile").read_text() for each in pushed)


def test_actionlint_finds_nothing_in_the_workflows():
    workflows = sorted((ROOT / ".github/workflows").iterdir())
    assert workflows and run("actionlint", f"-shellcheck={TOOLS / 'shellcheck'}", *workflows) == ""


def test_the_memory_limit_counts_the_search_workers():
    def limit(**values):
        pod = one(chart(**values), "Deployment")["spec"]["template"]["spec"]
        return pod["containers"][0]["resources"]["limits"]["memory"]

    assert (limit(searchWorkers=4), limit(resources={"limits": {"memory": "3Gi"}})) == ("1792Mi", "3Gi")


def test_listed_namespaces_need_no_cluster_role():
    objects = chart(namespaces=["a", "b"])
    assert not [each for each in objects if each["kind"].startswith("Cluster")]
    assert [each["metadata"]["namespace"] for each in objects if each["kind"] == "Role"] == [
        "a",
        "b",
        "default",
    ]


def test_the_alerts(tmp_path):
    rules = one(chart(monitoring={"alerts": True, "runbook": "https://example.com/r"}), "PrometheusRule")[
        "spec"
    ]
    for rule in rules["groups"][0]["rules"]:
        assert rule["annotations"].pop("runbook_url") == f"https://example.com/r#{rule['alert'].lower()}"
        assert f"## {rule['alert']}\n" in (ROOT / "docs/runbook.md").read_text()
    tests = (ROOT / "tests/operator/alerts.test.yaml").read_text()
    (tmp_path / "alerts.yaml").write_text(yaml.safe_dump(rules))
    (tmp_path / "tests.yaml").write_text(tests)
    run("promtool", "test", "rules", tmp_path / "tests.yaml")
    assert [rule["alert"] for rule in rules["groups"][0]["rules"] if rule["alert"] not in tests] == []


def test_each_tenants_overlay_is_valid():
    manifests = parse_manifests(run("kustomize", "build", ROOT / "examples/per-tenant").encode())
    assert [(each.namespace, each.spec.replicas, bool(each.spec.autoscaling)) for each in manifests] == [
        ("search", 2, False),
        ("support", 1, True),
    ]


def test_the_gitops_examples_name_real_paths_and_values():
    _, release, models = yaml.safe_load_all((ROOT / "examples/flux/setpoint.yaml").read_text())
    flux = release["spec"]["chart"]["spec"]["chart"], release["spec"]["values"], models["spec"]["path"]
    operator, models = (
        each["spec"]["source"]
        for each in yaml.safe_load_all((ROOT / "examples/argocd/setpoint.yaml").read_text())
    )
    for chart_path, values, models_path in (
        flux,
        (operator["path"], operator["helm"]["valuesObject"], models["path"]),
    ):
        assert (ROOT / chart_path).samefile(ROOT / "charts/setpoint")
        assert values["engineImage"] in json.dumps(one(chart(**values), "Deployment"))
        assert (ROOT / models_path / "kustomization.yaml").is_file()


@pytest.fixture(scope="module")
def health_check(tmp_path_factory):
    """The Lua, as the Kustomize component puts it into Argo CD's settings."""
    folder = tmp_path_factory.mktemp("argocd")
    (folder / "health").symlink_to(ROOT / "deploy/argocd")
    (folder / "cm.yaml").write_text("{apiVersion: v1, kind: ConfigMap, metadata: {name: argocd-cm}}")
    (folder / "kustomization.yaml").write_text("{resources: [cm.yaml], components: [health]}")
    settings = yaml.safe_load(run("kustomize", "build", folder))
    assert settings["metadata"]["name"] == "argocd-cm"
    return settings["data"]["resource.customizations.health.setpoint.dev_LLMDeployment"]


def as_lua(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"[{json.dumps(key)}]={as_lua(each)}" for key, each in value.items()) + "}"
    return "{" + ",".join(map(as_lua, value)) + "}" if isinstance(value, list) else json.dumps(value)


def status(true_one, generation=2):
    return Stamp(Status(), generation, 0).halted(true_one, "Reason", "The cause.").as_json()


@pytest.mark.parametrize(
    ("fields", "health"),
    [
        ({}, "Progressing Waiting for the operator."),
        ({"status": {"observedGeneration": -1}}, "Progressing Waiting for the operator."),
        ({"status": status("Ready", generation=1)}, "Progressing Waiting for the operator."),
        ({"status": status("Reconciling")}, "Progressing The cause."),
        ({"status": status("Stalled")}, "Degraded The cause."),
        ({"status": status("Ready")}, "Healthy The cause."),
        ({"status": status("Ready"), "spec": {"suspend": True}}, "Suspended The cause."),
    ],
    ids=range(7),
)
def test_argo_cds_health_check(health_check, fields, health):
    resource = as_lua({"metadata": {"generation": 2}, "spec": {}} | fields)
    script = (
        f"obj = {resource}\nlocal h = (function()\n{health_check}\nend)()\nio.write(h.status, ' ', h.message)"
    )
    assert run("lua", "-", input=script) == health
