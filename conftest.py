import gc
import os
import signal

import aiohttp
import pytest
from hypothesis import settings

# Triton reads this once, on import. It also keeps the tests' engines off any GPU.
os.environ["TRITON_INTERPRET"] = "1"
# Workers share the cores, and a thread that spins while it waits holds up another's.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
# Tests start hundreds of Pythons, which would each compile every module again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Or the simulations would spend their time in walking all that torch and Transformers import."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from testkit.engines.checkpoints import write_checkpoint

    return str(write_checkpoint(tmp_path_factory.mktemp("tiny-llama")))


@pytest.fixture
async def session():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
        yield client
