import pytest

from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Large enough that reading its weights takes most of a step, so that batching pays as it really does."""
    folder = tmp_path_factory.mktemp("small-llama")
    return str(write_checkpoint(folder, hidden_size=512, intermediate_size=2048, num_hidden_layers=6))
