from contextlib import nullcontext

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.manifest import (
    ManifestError,
    parse_manifests,
    parse_spec,
    read_bundle,
    read_manifest,
)
from setpoint_operator.spec.units import amount, seconds
from setpoint_tuner.policy import Mode
from setpoint_tuner.slo import Target
from testkit.manifests import RIGHT_SPECS, SPELLINGS, WRONG_SPECS, resource, secret, spelled, write_manifest
from testkit.processes import ROOT

CLEAN = (ROOT / "examples/chat.yaml").read_text()


def only_manifest(content):
    (manifest,) = parse_manifests(content)
    return manifest


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid(path):
    bundle = read_bundle(path)
    assert bundle.gateways or [each.name for each in bundle.deployments] == [path.stem]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# café\n{CLEAN}".encode("cp1252"),
        CLEAN.replace("\n", " \t\n").encode(),
        f"---\nkind: Namespace\n---\n\ufeff{CLEAN}---\n".encode(),
        f"{CLEAN}  tuning:\n    # mode: Apply\n".encode(),
        CLEAN.replace("  slo:\n", "  slo:\n    <<: &base {percentile: 95}\n").encode(),
    ],
    ids=["windows", "utf-16", "cp1252", "trailing-tabs", "documents", "empty-section", "anchors"],
)
def test_a_file_as_people_save_it_means_the_same(content):
    assert only_manifest(content).spec.model_dump() == only_manifest(CLEAN.encode()).spec.model_dump()


@pytest.mark.parametrize(
    ("fields", "message"), [*WRONG_SPECS, ({"model": None}, "spec.model is required")], ids=str
)
def test_a_wrong_spec_names_the_field_and_what_is_allowed(fields, message):
    with pytest.raises(ManifestError) as error:
        parse_spec({"model": "m"} | fields)
    assert message in str(error.value)


@pytest.mark.parametrize("fields", RIGHT_SPECS, ids=range(len(RIGHT_SPECS)))
def test_a_right_spec_means_the_same_once_saved(fields):
    spec = parse_spec({"model": "m"} | fields)
    assert parse_spec(spec.model_dump(mode="json", exclude_unset=True)) == spec


def test_secrets_are_read_from_the_same_file_and_namespace():
    def placed(document, namespace):
        return document | {"metadata": document["metadata"] | {"namespace": namespace}}

    encoded = secret("encoded") | {"data": {"token": "a2V5\n", "sealed": "ENC[AES256_GCM,data:x]"}}
    documents = [
        placed(resource(model="m"), "team"),
        secret("plain", token="hush"),
        {"kind": "List", "items": [placed(encoded, "team"), placed(secret("theirs", token="x"), "other")]},
    ]
    manifest = only_manifest(yaml.safe_dump_all(documents).encode())
    assert manifest.secrets == {"plain": {"token": b"hush"}, "encoded": {"token": b"key"}}
    assert "hush" not in repr(manifest)


def test_of_several_deployments_the_wrong_one_is_named():
    documents = [resource("good", model="m"), resource("bad", model="m", replica=2)]
    with pytest.raises(ManifestError, match=r"^bad: spec\.replica is not a field"):
        parse_manifests(yaml.safe_dump_all(documents).encode())


HEAD = "apiVersion: setpoint.dev/v1alpha1\nkind: LLMDeployment\nmetadata: {name: chat}\nspec:\n  model: m\n"


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("source: {revision: 2024-06-01}", {"source": {"revision": "2024-06-01"}}),
        ("servedModelName: 3:8", {"servedModelName": "3:8"}),
        ("pricePerHour: 5e-1", {"pricePerHour": 0.5}),
        ("replicas: 2.0", {"replicas": 2}),
        (
            "tuning: {bounds: {chunkSize: &a {<<: {max: 8}, max: 9}}}\nstatus: {<<: *a}",
            {"tuning": {"bounds": {"chunkSize": {"max": 9}}}},
        ),
    ],
)
def test_values_are_read_as_kubectl_reads_them(written, meant):
    assert only_manifest(f"{HEAD}  {written}".encode()).spec == parse_spec({"model": "m"} | meant)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "  resources: {limits: {cpu: 0.5}}", 'limits.cpu must be in quotes for a cluster: "0.5"'),
        (HEAD + "  servedModelName: y", "servedModelName must be text, in quotes"),
        (HEAD.replace("chat", "chat, labels: {version: 2}"), "labels.version must be text"),
        (HEAD.replace("chat", "chat, labels: {model: org/name}"), "labels.model must be at most 63"),
        (HEAD.replace("chat", "chat, annotations: {my note: x}"), "must be a key such as"),
        (HEAD.replace("chat", "chat, namespace: Team_A"), "metadata.namespace must be"),
        (
            f"{HEAD}---\n{HEAD.replace('LLMD', 'LlmD')}",
            "kind must be LLMDeployment, LLMGateway or LLMTuner, not 'LlmDeployment'",
        ),
    ],
    ids=range(7),
)
def test_what_only_a_cluster_refuses_still_runs_on_one_machine(text, message):
    assert only_manifest(text.encode()).name == "chat"
    with pytest.raises(ManifestError, match=message):
        parse_manifests(text.encode(), for_cluster=True)


@pytest.mark.parametrize(("line", "is_taken"), SPELLINGS.items())
def test_validate_gives_kubectls_verdict_on_a_spelling(line, is_taken):
    with nullcontext() if is_taken else pytest.raises(ManifestError, match="must be"):
        assert parse_manifests(spelled(line).encode(), for_cluster=True)[0].name == "chat"


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no document has `kind: LLMDeployment`"),
        ("spec: [\n", "line 2: not valid YAML"),
        ("spec:\n\tmodel: m", "indent with spaces"),
        ("kind: llmdeployment", "not 'llmdeployment'"),
        ("slo: !!bool x", "not valid YAML"),
        (CLEAN.replace("memory:", "memroy:"), "must name cpu, memory"),
        (CLEAN.replace("4Gi", "500m"), "500m is under 1Mi"),
        ("[" * 5000, "not valid YAML"),
        ("#" * (1 << 20) + "\n", "at most 1 MiB"),
        (CLEAN + "  model: other\n", "model is given twice"),
        (f"{CLEAN}---\n{CLEAN}", "give each its own file"),
        (CLEAN.replace("v1alpha1", "v1"), "apiVersion must be setpoint.dev/v1alpha1"),
        (CLEAN.replace("spec:", "specs:"), "did you mean spec"),
        (yaml.safe_dump(resource("../escape", model="m")), "metadata.name must be"),
        (
            CLEAN.replace("  name:", "  lables: {}\n  name:"),
            r"metadata.lables is not a field \(did you mean labels",
        ),
        (ALIASES, "its anchors repeat"),
        ("a: &a [*a]", "its anchors repeat"),
        (CLEAN.replace("  ", "\xa0\xa0"), "replace its no-break spaces"),
        (CLEAN.replace(": ", ":\xa0"), "replace its no-break spaces"),
        (CLEAN.replace("model: ", "model: \xa0"), "replace its no-break spaces"),
        ("[" * (1 << 20), "not valid YAML"),
    ],
    ids=range(21),
)
def test_a_wrong_file(text, message, tmp_path):
    (tmp_path / "m.yaml").write_text(text)
    with pytest.raises(ManifestError, match=message):
        read_manifest(tmp_path / "m.yaml")


KEYS = st.sampled_from(
    [
        "slo",
        "engine",
        "tuning",
        "bounds",
        "maxNumSeqs",
        "chunkSize",
        "min",
        "max",
        "latency",
        "resources",
        "limits",
        "tenants",
        "pod",
        "env",
        "labels",
        "rollout",
        "maxSurge",
        1,
    ]
)
VALUES = st.recursive(
    st.integers() | st.floats() | st.text(max_size=4) | st.booleans(),
    lambda inner: st.dictionaries(KEYS, inner) | st.lists(inner),
)


@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_spec_is_either_usable_or_explained(fields):
    try:
        assert parse_spec({"model": "m"} | fields).policy().start
    except ManifestError as error:
        assert str(error).startswith("spec")


def test_the_mode_follows_the_slo_and_defaults_fit_the_bounds():
    assert parse_spec({"model": "m"}).policy().mode is Mode.RECOMMEND
    bounds = {"maxNumSeqs": {"min": 100}, "maxNumBatchedTokens": {"max": 256}}
    policy = parse_spec({"model": "m", "slo": {"latency": "1m30s"}, "tuning": {"bounds": bounds}}).policy()
    assert (policy.mode, policy.slo.targets, policy.start) == (
        Mode.APPLY,
        {Target.LATENCY: 90},
        Knobs(100, 256, 256),
    )


def test_units():
    assert list(map(seconds, ["150ms", "2.5s", "1h1m"])) == [0.15, 2.5, 3660]
    assert list(map(amount, ["4Gi", "500m", 2, "1e3", "1.5G"])) == [4 << 30, 0.5, 2, 1000, 1.5e9]


def test_a_misspelt_field_of_an_alternative_is_named(tmp_path):
    alternatives = [
        {"name": "a", "engine": {"extraArgs": ["--seed=1"]}},
        {"name": "b", "engine": {"dtyp": "x"}},
    ]
    with pytest.raises(ManifestError, match=r"spec.tuning.alternatives\[1\].engine.dtyp is not a field"):
        read_bundle(write_manifest(tmp_path / "m.yaml", model="m", tuning={"alternatives": alternatives}))
