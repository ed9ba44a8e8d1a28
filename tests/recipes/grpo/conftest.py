import json

import pytest

from tests.recipes.grpo.cases import GRPO, REWARD, prompts
from tests.recipes.sft_llama_fsdp.cases import write_records
from tests.tiny_models import save_tiny_model


@pytest.fixture(scope="package")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "reward.py").write_text(REWARD)
    base = save_tiny_model(folder / "llama")
    # Many stop tokens, so that samples differ in length. The sampling settings beside them must have no effect.
    settings = {"eos_token_id": list(range(100, 130)), "do_sample": True, "top_k": 1, "repetition_penalty": 2.0}
    (base / "generation_config.json").write_text(json.dumps(settings))
    data = write_records(folder / "prompts.jsonl", prompts())
    return GRPO | {"base_model": base, "data_path": data, "reward": f"{folder / 'reward.py'}:spread"}
