"""Starts other engines' servers, each with the settings that suit it."""

import os
from contextlib import contextmanager
from ctypes.util import find_library
from pathlib import Path

from testkit.engines.vllm import LOOPBACK_ONLY
from testkit.processes import running


def llama_settings(lengths, slots, threads):
    """A slot for each request, just long enough, and no copying of finished prompts to a host cache."""
    context = -(-(max(map(sum, lengths)) + 1) // 256) * 256 * slots
    return f"-t {threads} -tb {threads} -np {slots} -c {context} --cache-ram 0"


def vllm_environment(where, threads, kv_gibibytes):
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))
    environment = LOOPBACK_ONLY | {
        "VLLM_CPU_KVCACHE_SPACE": str(kv_gibibytes),
        "VLLM_CPU_OMP_THREADS_BIND": cores,
    }
    # It is slower without these, and its docs say to preload them.
    libraries = [
        *Path(where).parents[1].glob("lib/libiomp5.so"),
        *filter(None, [find_library("tcmalloc_minimal")]),
    ]
    return environment | {"LD_PRELOAD": ":".join(map(str, libraries))}


@contextmanager
def started(command, environment=None):
    with running(
        *command[1:], "--host", "127.0.0.1", command=[command[0]], env=environment, ready=False
    ) as peer:
        peer.wait_until_ready(1800, path="/health")
        yield peer
