import pytest

from tests.recipes.picotron_tp.reference import Bench


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("picotron_tp"))
