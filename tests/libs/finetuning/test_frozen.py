"""`load_frozen`, against transformers."""

import pytest
import torch

from libs.data import Forest
from libs.errors import UserError
from libs.finetuning import FinetuneSettings, ModelSource, build_engine, load_frozen
from libs.finetuning.frozen import frozen_source
from libs.kernels import Kernels
from libs.parallel import Mesh, local
from tests.launch import on_ranks
from tests.tiny_models import load_reference, random_branches, reference_loss, save_tiny_model
from tests.tiny_tokenizer import tiny_tokenizer


def source_of(folder, **flags):
    return ModelSource(FinetuneSettings(base_model=str(folder), dtype="float32", device="cpu", **flags))


def losses_beside_a_sharded_student(student, teacher):
    mesh, source = Mesh.from_env("cpu"), source_of(student, lora_rank=2)
    build_engine(*source.build(Kernels("torch"), torch.float32, 64), source.settings, mesh)
    models = [load_frozen(source, mesh, name, shard=shard) for name in (None, teacher) for shard in (False, True)]
    assert not any(model.training or any(p.requires_grad for p in model.parameters()) for model in models)
    held = [sum(local(parameter).numel() for parameter in model.parameters()) for model in models]
    assert held[3] < 0.51 * held[2]
    return [model(Forest.of(random_branches(seed=mesh.rank))).item() for model in models]


def test_a_teacher_and_a_reference_give_transformers_loss_on_each_rank_whole_or_sharded(tmp_path):
    student, teacher = save_tiny_model(tmp_path / "student"), save_tiny_model(tmp_path / "teacher", "qwen3")
    for rank, losses in enumerate(on_ranks(2, losses_beside_a_sharded_student, student, str(teacher))):
        expected = [reference_loss(load_reference(f), random_branches(seed=rank)).item() for f in (student, teacher)]
        assert losses == pytest.approx([expected[0]] * 2 + [expected[1]] * 2, rel=1e-5)


def test_nf4_applies_to_the_runs_own_starting_model_too(tmp_path):
    source = source_of(save_tiny_model(tmp_path))
    assert frozen_source(source, Mesh.from_env("cpu"), None, nf4=True).nf4 and not source.nf4


def test_a_teacher_whose_token_ids_mean_other_tokens_is_refused(tmp_path):
    tokenizers = [tiny_tokenizer(), tiny_tokenizer()]
    for tokenizer, token in zip(tokenizers, ("<yes>", "<no>"), strict=True):
        tokenizer.add_tokens([token])
    student, teacher = (
        save_tiny_model(tmp_path / str(index), tokenizer=tokenizer, vocab_size=len(tokenizer))
        for index, tokenizer in enumerate(tokenizers)
    )
    with pytest.raises(UserError, match="is '<yes>' in the model being trained, and is '<no>'"):
        load_frozen(source_of(student), Mesh.from_env("cpu"), str(teacher))
