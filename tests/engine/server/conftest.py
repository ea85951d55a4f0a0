import pytest

from tests.support.engines import serving


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model) as served:
        yield served
