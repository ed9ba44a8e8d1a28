"""A copied recipe adds a head of its own with `Finetuning.add_head`."""

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from torch import nn

from tests.launch import on_ranks, read_metrics
from tests.recipes.sft_llama_fsdp.cases import COMMON, conversations, encode, train_reference, write_records
from tests.tiny_models import load_reference, save_tiny_model
from tests.tiny_vision import picture_chats, save_vision_model, write_chats


def train_with_head(**flags):
    from libs.data import ChatData
    from libs.finetuning import FinetuneSettings, Finetuning
    from libs.parallel import Mesh
    from libs.training import Run, Schedule, per_example

    def loss_fn(model, micro_batch):
        forest = micro_batch["forest"]
        return per_example((model.value(model(forest, output="hidden"))[forest.branch_ends, 0] - 1) ** 2)

    settings = FinetuneSettings(**{name: COMMON[name] for name in COMMON.keys() - {"preview_tokens"}} | flags)
    with Run(settings, Mesh.from_env("cpu")) as run:
        job = Finetuning(run)
        job.add_head("value", lambda width: nn.Linear(width, 1))
        start = {name: value.clone() for name, value in job.model.value.state_dict().items()}
        data = job.check(ChatData(settings.chat_options(settings.data_path), job.source.tokenizer))
        batches = data.train.batches(run.batching)
        engine, schedule = job.build_engine(), Schedule.of(settings, len(batches))
        run.start(engine, batches, schedule)
        for step, batch in run.steps():
            engine.accumulate(batch, loss_fn)
            run.log(step, **engine.update(schedule(step)))
            run.save_if_due(step)
        with run.finish() as folder:
            job.export(engine, folder, [])
    return start


@pytest.mark.parametrize("engine", [{}, pytest.param({"deepspeed_config": "zero3"}, marks=pytest.mark.slow)])
def test_an_added_head_is_seeded_sharded_trained_and_exported(tmp_path, engine):
    base, data = save_tiny_model(tmp_path / "base"), write_records(tmp_path / "chats.jsonl", conversations())
    flags = {"base_model": str(base), "data_path": str(data), "output_dir": str(tmp_path / "run")}
    flags |= {name: f"recipes/dpo/configs/{value}.json" for name, value in engine.items()}
    start, _ = on_ranks(2, lambda: train_with_head(**flags))

    model = load_reference(base)
    model.value = nn.Linear(32, 1)
    model.value.load_state_dict(start)

    def loss_of(model, step):
        states = (model.model(torch.tensor([encode(record)[0][:-1]]))[0][0, -1] for record in step)
        return sum((model.value(state)[0] - 1) ** 2 for state in states) / len(step)

    assert read_metrics(tmp_path / "run") == approx(
        train_reference(model, conversations(), 1, loss_of)["loss"], rel=2e-4
    )
    torch.testing.assert_close(
        load_file(tmp_path / "run" / "heads.safetensors"), model.value.state_dict(prefix="value.")
    )
    assert load_reference(tmp_path / "run")


@pytest.mark.parametrize("rank", [0, 2])
def test_exporting_a_finished_run_again_keeps_its_head(tmp_path, rank):
    from libs.finetuning import ExportFlags, run_export

    base, data = save_tiny_model(tmp_path / "base"), write_records(tmp_path / "chats.jsonl", conversations())
    run, out = tmp_path / "run", tmp_path / "out"
    train_with_head(base_model=str(base), data_path=str(data), output_dir=str(run), lora_rank=rank)
    run_export(ExportFlags(checkpoint=str(run), output_dir=str(out), merge=bool(rank)))
    assert (out / "heads.safetensors").read_bytes() == (run / "heads.safetensors").read_bytes()
    assert load_reference(out)


def test_a_head_stays_when_the_images_in_the_data_move_the_model_to_the_stock_path(tmp_path, monkeypatch):
    from libs.models.images.vision import Verdict

    monkeypatch.setenv("LADLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("libs.finetuning.source.probe_images", lambda *_: Verdict(obstacle="the test says so"))
    base, data = save_vision_model(tmp_path / "base"), write_chats(tmp_path / "chats.jsonl", picture_chats(tmp_path))
    start = train_with_head(base_model=str(base), data_path=str(data), output_dir=str(tmp_path / "run"), seq_len=256)
    moved = load_file(tmp_path / "run" / "heads.safetensors")["value.weight"] - start["weight"]
    assert 0 < moved.abs().max() < 0.1
