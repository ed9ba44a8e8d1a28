import json

import pytest

from tests.recipes.distill.cases import DISTILL, STOP_IDS
from tests.recipes.sft_llama_fsdp.cases import conversations, write_records
from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="package")
def flags(tmp_path_factory):
    """The teacher is of another family and width, divides its logits by 0.5, and pads its vocabulary further."""
    folder = tmp_path_factory.mktemp("inputs")
    student = save_tiny_model(folder / "student", vocab_size=324)
    (student / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_IDS}))  # So that lengths differ.
    sizes = {"vocab_size": 336, "hidden_size": 64, "intermediate_size": 64}
    teacher = save_tiny_model(folder / "teacher", "granite", seed=1, logits_scaling=0.5, **sizes)
    data = write_records(folder / "chats.jsonl", conversations())
    return DISTILL | {"base_model": student, "teacher_model": teacher, "data_path": data}
