"""DPO and GRPO on a model of each path: the stock forward, a hybrid, and a mixture of experts."""

import pytest

from tests.recipes.dpo import cases as dpo
from tests.recipes.dpo import test_losses as dpo_checks
from tests.recipes.grpo import cases as grpo
from tests.recipes.grpo import test_losses as grpo_checks
from tests.recipes.sft_llama_fsdp.cases import BATCH, write_records
from tests.tiny_models import load_reference, save_tiny_model

MODELS = {
    "bloom": {"hidden_dropout": 0.2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mixtral": {"num_local_experts": 4, "router_jitter_noise": 0.1},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", MODELS)
def test_both_recipes_equal_their_formulas_on_two_sharded_ranks(family, tmp_path):
    base = save_tiny_model(tmp_path / "base", family, **MODELS[family])
    (tmp_path / "reward.py").write_text(grpo.REWARD)
    runs = {
        "dpo": dpo.DPO | {"data_path": write_records(tmp_path / "pairs.jsonl", dpo.pairs())},
        "grpo": grpo.GRPO | {"data_path": write_records(tmp_path / "prompts.jsonl", grpo.prompts()), "beta": 0.2},
    }
    runs["grpo"]["reward"] = f"{tmp_path}/reward.py:spread"
    dpo_checks.train_on_ranks(
        [run | {"base_model": base, "output_dir": tmp_path / name} for name, run in runs.items()], 2
    )

    dpo_checks.assert_same_history(tmp_path / "dpo", dpo.train_by_formula(load_reference(base), dpo.pairs()))
    expected = grpo.train_by_formula(load_reference(base), grpo.logged_groups(tmp_path / "grpo"), BATCH, beta=0.2)
    grpo_checks.assert_same_history(tmp_path / "grpo", expected)
