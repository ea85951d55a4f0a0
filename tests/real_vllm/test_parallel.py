"""Several ranks of a real vLLM on loopback: as stages of a pipeline, and as data-parallel schedulers."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from setpoint_tuner.offline.records import REPORT
from testkit.engines.serving import Http
from testkit.engines.vllm import VLLM, fast_dtype, serving_variables, vllm_spec
from testkit.processes import ADMIN_TOKEN, REAL_MODEL, SETPOINT, running, status_of, wait_for
from testkit.sites import site

ONE_THREAD = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}


def ranks_of(where):
    (group,) = where.engine_processes()
    return psutil.Process(group).children()


@pytest.mark.timeout(1500)
def test_two_nodes_serve_one_model_and_killing_either_restarts_both(tmp_path):
    spec = vllm_spec(REAL_MODEL, maxModelLen=512) | {"nodes": 2}
    # In eager mode the CPU build skips the warm-up that makes a later stage's buffers, and then fails.
    spec["engine"]["extraArgs"] = ['--compilation-config={"mode": 2, "backend": "eager"}']
    spec["pod"]["env"] += [{"name": name, "value": value} for name, value in ONE_THREAD.items()]
    with site("local", tmp_path) as where:
        where.apply(spec)
        where.wait_until_ready()
        for victim in (1, 0):
            assert Http(where.url).complete(max_tokens=8).status == 200
            (url,), before = where.engine_urls(), ranks_of(where)
            report = REPORT.validate_python(
                Http(url).call("GET", "/admin/records", token=where.admin_token).json
            )
            assert report.config.pipeline_stages == 2 and report.steps and where.status().replicas == 1
            family = [*before, *(child for each in before for child in each.children(recursive=True))]
            before[victim].kill()
            assert not [
                each for each in psutil.wait_procs(family, timeout=30)[1] if each.status() != "zombie"
            ]
            wait_for(
                lambda: status_of(f"{where.engine_urls()[0]}/ready") == 200, where.logs, seconds=600, every=1
            )
            wait_for(lambda: where.status().ready_replicas, where.logs)
        assert Http(where.url).complete(max_tokens=8).status == 200 and where.status().engine_restarts == 2


@pytest.mark.timeout(900)
def test_knobs_reach_every_data_parallel_rank_through_any_http_process():
    flags = ["--host=127.0.0.1", "--enforce-eager", f"--dtype={fast_dtype()}", "--data-parallel-size=2"]
    command = [*SETPOINT, "attach", "--", VLLM, "serve", REAL_MODEL, "--max-model-len=512"]
    with running(*flags, command=command, env=serving_variables() | ONE_THREAD, ready=False) as server:
        server.wait_until_ready(600, path="/health")
        http = Http(server.url)

        def most_running_at(sequences, cursor):
            assert (
                http.call("PATCH", "/admin/knobs", {"maxNumSeqs": sequences}, token=ADMIN_TOKEN).status == 200
            )
            with ThreadPoolExecutor(24) as clients:
                assert {
                    e.status
                    for e in clients.map(lambda _: http.complete(max_tokens=16, ignore_eos=True), range(24))
                } == {200}
            report = REPORT.validate_python(
                http.call("GET", f"/admin/records?steps={cursor}", token=ADMIN_TOKEN).json
            )
            assert report.config.data_parallel_ranks == 2 and all(divmod(report.step_cursor, 1 << 40))
            return max(each.running for each in report.steps), report.step_cursor

        most, cursor = most_running_at(2, 0)
        assert most == 2 and most_running_at(5, cursor)[0] == 5
        assert server.log.count("Knobs: maxNumSeqs=5 ") == 2
        assert status_of(f"{server.url}/ready") == 404  # as without the plugin
