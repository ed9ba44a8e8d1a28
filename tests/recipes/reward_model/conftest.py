import pytest

from tests.recipes.reward_model.cases import REWARD, records_of, save_classifier
from tests.recipes.sft_llama_fsdp.cases import write_records


@pytest.fixture(scope="package")
def flags(tmp_path_factory):
    """The base is a classifier already, so that the plain loop starts from the same head."""
    folder = tmp_path_factory.mktemp("inputs")
    data_path = write_records(folder / "pairs.jsonl", records_of("pair"))
    return REWARD | {"base_model": save_classifier(folder / "classifier"), "data_path": data_path}
