import os

import aiohttp
import pytest
from hypothesis import settings

# Triton reads this once, on import. It also keeps the tests' engines off any GPU.
os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.checkpoints import write_checkpoint

    return str(write_checkpoint(tmp_path_factory.mktemp("tiny-llama")))


@pytest.fixture
async def session():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
        yield client
