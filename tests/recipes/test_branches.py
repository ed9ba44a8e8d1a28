"""--init_from refuses a flag that gives the stored tensors another meaning, although their shapes fit."""

import pytest

from libs.errors import UserError
from tests.recipes.sft_llama_fsdp.cases import COMMON, call, conversations, write_records
from tests.tiny_models import save_tiny_model
from tests.tiny_moe import save_tiny_moe

GPT = {"recipe": "pretrain_gpt", "architecture": "gpt2", "d_model": 16, "num_layers": 1, "sample_tokens": 0}
LLAMA = {"recipe": "picotron_tp", "hidden_size": 16, "num_hidden_layers": 1}


@pytest.mark.parametrize("init_mode", ["full", "weights"])
@pytest.mark.parametrize(
    ("model", "names"), [(GPT, ["num_heads"]), (LLAMA, ["num_attention_heads", "num_key_value_heads"])]
)
def test_another_number_of_heads_is_refused(tmp_path, model, names, init_mode):
    (tmp_path / "text.txt").write_text("the cat is going to sea " * 20)
    flags = model | {"train_path": tmp_path / "text.txt", "tokenizer": "bytes", "seq_len": 8, "device": "cpu"}
    flags |= {"global_batch_size": 2, "val_fraction": 0}
    call("train", **flags, **dict.fromkeys(names, 2), train_steps=1, output_dir=tmp_path / "run")
    flags |= {"init_from": tmp_path / "run", "init_mode": init_mode, "output_dir": tmp_path / "branch"}
    with pytest.raises(UserError, match=f"has --{names[0]} 2, not 4"):
        call("train", **flags, **dict.fromkeys(names, 4), train_steps=2)
    call("train", **flags, **dict.fromkeys(names, 2), train_steps=2)


def test_another_optimizer_for_the_experts_is_refused_if_there_are_experts(tmp_path):
    flags = COMMON | {"data_path": write_records(tmp_path / "chats.jsonl", conversations()), "optimizer": "muon"}

    def branch(base):
        call("train", **flags, base_model=base, train_steps=1, output_dir=f"{base}-run")
        changes = {"init_from": f"{base}-run", "muon_experts": False, "output_dir": f"{base}-branch"}
        call("train", **flags, **changes, base_model=base, train_steps=2)

    branch(save_tiny_model(tmp_path / "dense"))
    with pytest.raises(UserError, match=r"has --muon_experts True, not False.*--init_mode weights"):
        branch(save_tiny_moe(tmp_path / "mixture"))


@pytest.mark.parametrize("init_mode", ["full", "weights"])
def test_another_scale_of_the_adapter_is_refused(tmp_path, init_mode):
    flags = COMMON | {"data_path": write_records(tmp_path / "chats.jsonl", conversations()), "lora_rank": 2}
    flags |= {"base_model": save_tiny_model(tmp_path / "base")}
    call("train", **flags, lora_alpha=16, train_steps=1, output_dir=tmp_path / "run")
    flags |= {"init_from": tmp_path / "run", "init_mode": init_mode, "output_dir": tmp_path / "branch"}
    with pytest.raises(UserError, match=r"has --lora_alpha 16\.0, not None"):
        call("train", **flags, train_steps=2)
    call("train", **flags, lora_alpha=16, train_steps=2)
