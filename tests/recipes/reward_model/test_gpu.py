"""A reward model, KTO and --reward with a model: on the simulated GPU, and on a real one."""

import pytest
from pytest import approx

from tests.recipes.dpo.cases import DPO
from tests.recipes.dpo.test_kto import thumbs
from tests.recipes.grpo.cases import GRPO, prompts
from tests.recipes.reward_model.cases import records_of
from tests.recipes.sft_llama_fsdp.cases import call, history_of, write_records
from tests.simulated_gpu import on_simulated_gpu
from tests.test_simulated_gpu import functions, second_step
from tests.tiny_models import save_tiny_model


@pytest.fixture
def runs(flags, tmp_path):
    base = {"base_model": save_tiny_model(tmp_path / "base")}
    return {
        "pairs": flags,
        "labels": flags | {"data_path": write_records(tmp_path / "labels.jsonl", records_of("label")), "lora_rank": 4},
        "kto": DPO | base | {"loss": "kto", "data_path": write_records(tmp_path / "thumbs.jsonl", thumbs())},
        "grpo": GRPO
        | base
        | {"data_path": write_records(tmp_path / "prompts.jsonl", prompts()), "reward": flags["base_model"]},
    }


@pytest.mark.parametrize("name", ["pairs", "labels", "kto", pytest.param("grpo", marks=pytest.mark.slow)])
def test_a_step_waits_only_to_read_its_totals_and_its_rewards(runs, tmp_path, name):
    flags = runs[name] | {"device": "cuda", "dtype": "bfloat16", "output_dir": tmp_path / "run"}
    trace = on_simulated_gpu(second_step, flags.pop("recipe"), flags)
    waits = functions(place for place in trace.waits if not place.startswith("libs/generation/"))
    assert waits.pop("Totals.take") == 1
    assert waits.keys() == ({"Forest.to", "_in_order"} if name == "grpo" else set())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["pairs", "labels", "kto"])
def test_a_gpu_gives_the_cpus_losses_and_gradient_norms(runs, tmp_path, name):
    for device in ("cpu", "cuda"):
        call("train", **runs[name] | {"device": device}, output_dir=tmp_path / device)
    for key, values in history_of(tmp_path / "cuda").items():
        assert values == approx(history_of(tmp_path / "cpu")[key], rel=5e-3), key
