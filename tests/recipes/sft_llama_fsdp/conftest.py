import pytest

from tests.recipes.sft_llama_fsdp.cases import conversations, write_records
from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """The flags that name a tiny Llama, with a tied head, and `conversations()`."""
    folder = tmp_path_factory.mktemp("inputs")
    return {
        "base_model": save_tiny_model(folder / "llama"),
        "data_path": write_records(folder / "chats.jsonl", conversations()),
    }
