"""What a real vLLM does with a bad request, with a dead core, and with a model from S3."""

import shutil

import psutil
import pytest
from huggingface_hub import snapshot_download

from testkit.engines.serving import Http
from testkit.engines.vllm import vllm_spec
from testkit.manifests import secret
from testkit.processes import REAL_MODEL, wait_for
from testkit.sites import site
from tests.support import s3

pytestmark = pytest.mark.timeout(1800)
HELLO = [{"role": "user", "content": "Hello"}]
NOWHERE = {"type": "object", "properties": {"a": {"$ref": "#/$defs/nowhere"}}}
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with site("local", tmp_path_factory.mktemp("local")) as where:
        where.apply(vllm_spec(REAL_MODEL, maxModelLen=512) | {"servedModelName": "smol"})
        where.wait_until_ready()
        yield where


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "/v1/responses",
            {"input": HELLO, "text": {"format": {"type": "json_schema", "name": "a", "schema": NOWHERE}}},
        ),
        (
            "/v1/messages",
            {
                "messages": HELLO,
                "max_tokens": 8,
                "output_config": {"format": {"type": "json_schema", "schema": NOWHERE}},
            },
        ),
    ],
)
def test_a_streamed_schema_that_leads_nowhere_is_the_clients_fault(served, path, body):
    gateway = Http(served.url)
    assert gateway.call("POST", path, body | {"model": "smol", "stream": True}).status == 400
    assert gateway.metric("setpoint_gateway_requests_total", ending="failed") == 0


def test_its_metrics_have_the_knobs(served):
    engine = Http(served.engine_urls()[0])
    wait_for(lambda: "setpoint_knob{" in engine.call("GET", "/metrics").text, "the knobs")
    assert engine.metric("setpoint_knob", knob="maxNumSeqs") == served.status().tuning.knobs.max_num_seqs


def test_a_core_that_is_killed_is_named_and_counted(served):
    (core,) = (each for each in psutil.Process().children(recursive=True) if "EngineCor" in each.name())
    core.kill()
    wait_for(lambda: served.status().engine_restarts, "the restart", seconds=120)
    assert "engine core died" in served.status().incidents[-1].cause


def test_an_embedding_model_from_s3_gives_the_vectors_that_it_gives_from_the_hub(tmp_path):
    def vector(name, model, *beside, **fields):
        (folder := tmp_path / name).mkdir()
        with site("local", folder) as where:
            where.apply(vllm_spec(model, dtype="float32") | fields, *beside)
            where.wait_until_ready()
            return (
                Http(where.url)
                .call("POST", "/v1/embeddings", {"input": "A lamp."})
                .json["data"][0]["embedding"]
            )

    snapshot = snapshot_download(EMBEDDER, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    with s3.bucket(shutil.copytree(snapshot, tmp_path / "bucket")) as bucket:
        source = {"s3": {"endpoint": bucket.endpoint, "credentialsSecretName": "aws"}}
        fetched = vector("s3", s3.URL, secret("aws", **s3.CREDENTIALS), source=source)
    assert fetched == pytest.approx(vector("hub", EMBEDDER), abs=1e-5)
