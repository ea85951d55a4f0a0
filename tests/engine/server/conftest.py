import pytest

from testkit.engines.serving import serving


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model) as served:
        yield served
