import pytest

from tests.recipes.sft_llama_fsdp.cases import conversations, write_records
from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="package")
def inputs(tmp_path_factory):
    """Flags for a small file of conversations, and a tiny Llama. With a tied head it would repeat one token."""
    folder = tmp_path_factory.mktemp("inputs")
    data_path = write_records(folder / "chats.jsonl", conversations())
    return {"base_model": save_tiny_model(folder / "llama", tie_word_embeddings=False), "data_path": data_path}
