import pytest

from tests.recipes.dpo.cases import DPO, pairs
from tests.recipes.sft_llama_fsdp.cases import write_records
from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="package")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return DPO | {
        "base_model": save_tiny_model(folder / "llama"),
        "data_path": write_records(folder / "pairs.jsonl", pairs()),
    }
