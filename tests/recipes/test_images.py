"""Images through the recipes and the commands, against the plain loop."""

import base64
import copy
import json
import os
import shlex
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only

import ladle
from libs.errors import UserError
from libs.finetuning.answering.command import run_generate
from libs.finetuning.answering.flags import GenerateFlags
from libs.finetuning.export import ExportFlags, run_export
from libs.models.lora import initial_value
from libs.training.run.logs.samples import answer_texts
from tests.launch import ROOT, read_metrics, run_script
from tests.recipes.dpo.cases import BETA, DPO
from tests.recipes.grpo.cases import GRPO, REWARD
from tests.recipes.sft_llama_fsdp.cases import COMMON, call, history_of, train_each, train_reference, write_records
from tests.servers import client_of, ladle_serve
from tests.simulated_gpu import on_simulated_gpu
from tests.test_guide import blocks
from tests.test_simulated_gpu import functions, second_step
from tests.tiny_families import load_family
from tests.tiny_models import assert_near, save_tiny_model
from tests.tiny_vision import (
    answer,
    load_processor,
    picture_chats,
    plain_inputs,
    plain_loss,
    save_picture,
    save_vision_model,
    write_chats,
)

slow = pytest.mark.slow
SMALL = {"size": {"longest_edge": 8}}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    chats = picture_chats(folder)
    return save_vision_model(folder / "base"), chats, write_chats(folder / "chats.jsonl", chats)


@pytest.fixture
def flags(inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("LADLE_CACHE", str(tmp_path / "cache"))
    own = {"base_model": inputs[0], "data_path": inputs[2], "output_dir": tmp_path / "run", "last_turn_only": True}
    return COMMON | own | {"seq_len": 256}


def trained_plainly(base, chats, train_vision=False, lora_rank=0, epochs=1, **settings):
    model, processor = load_family(base), load_processor(base, **settings)
    names = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear and name != "lm_head"]
    if lora_rank:
        targets = [name for name in names if train_vision or "text_model" in name]
        peft = get_peft_model(model, LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules=targets))
    for name, parameter in model.named_parameters():
        is_language = "text_model" in name or "lm_head" in name
        parameter.requires_grad &= train_vision or is_language
        if ".lora_" in name:
            ours = name.replace("text_model.", "") if is_language else f"tower.{name}"
            parameter.data = initial_value(ours, parameter.shape, 0)

    def mean_loss(model, step):
        losses, counts = zip(*(plain_loss(model, processor, chat) for chat in step), strict=True)
        return sum(losses) / sum(counts)

    history = train_reference(model, chats, epochs, mean_loss)
    return peft.merge_and_unload() if lora_rank else model, history


def assert_history(folder, history):
    for key, values in history_of(folder).items():
        assert values == pytest.approx(history[key], rel=2e-4), key


def assert_same_logits(model, folder, expected, chat, **settings):
    """`folder`'s own processor, with no settings, must prepare the image as training did."""
    ours, theirs = (plain_inputs(load_processor(folder, **each), chat) for each in ({}, settings))
    assert_near(model(**ours).logits, expected(**theirs).logits, 2e-4)


@pytest.mark.parametrize(
    ("lora_rank", "train_vision"),
    [(4, False), (0, True), pytest.param(0, False, marks=slow), pytest.param(4, True, marks=slow)],
)
def test_a_run_and_its_export_are_those_of_the_plain_loop(inputs, flags, encodings, lora_rank, train_vision):
    (base, chats, _), run = inputs, flags["output_dir"]
    options = {"lora_rank": lora_rank, "train_vision": train_vision}
    call("train", **flags, **options, num_epochs=2, processor_kwargs=json.dumps(SMALL), seed=0)
    expected, history = trained_plainly(base, chats, epochs=2, **options, **SMALL)
    assert_history(run, history)
    assert len(encodings) == (2 * (3 + 1) if train_vision else 3)
    loaded = PeftModel.from_pretrained(load_family(base), run) if lora_rank else load_family(run)
    assert_same_logits(loaded, run, expected, chats[3], **SMALL)
    if lora_rank and train_vision:
        run_export(ExportFlags(checkpoint=str(run), output_dir=str(merged := run.parent / "merged"), merge=True))
        assert_same_logits(load_family(merged), merged, expected, chats[3], **SMALL)


@slow
@pytest.mark.parametrize("train_vision", [False, True])
def test_ranks_without_images_do_not_hang_and_give_the_same_run(inputs, flags, tmp_path, train_vision):
    """The last step has one example with an image and one without, so of three ranks only one has an image."""
    runs = {
        f"{fsdp}-{rank}": flags | {"fsdp": fsdp, "lora_rank": rank, "activation_checkpointing": bool(rank)}
        for fsdp, rank in (("none", 4 * (not train_vision)), ("full_shard", 0), ("full_shard", 4))
    }
    own = {"train_vision": train_vision, "num_epochs": 2, "seed": 0}
    train_each([each | own | {"output_dir": tmp_path / name} for name, each in runs.items()], ranks=3)
    for name, each in runs.items():
        assert_history(tmp_path / name, trained_plainly(*inputs[:2], train_vision, each["lora_rank"], epochs=2)[1])


@slow
def test_qlora_trains_on_images_on_one_process_and_on_ranks(flags, tmp_path):
    flags |= {"quantize": "nf4", "lora_rank": 4, "train_vision": True, "num_epochs": 2}
    call("train", **flags)
    train_each([flags | {"fsdp": fsdp, "output_dir": tmp_path / fsdp} for fsdp in ("none", "full_shard")], ranks=2)
    history = history_of(flags["output_dir"])
    assert history["loss"][2] < history["loss"][0]
    for fsdp in ("none", "full_shard"):
        assert_history(tmp_path / fsdp, history)


@slow
@pytest.mark.parametrize(
    ("family", "lora_rank"),
    [("qwen2_5_vl", 0), ("qwen3_vl", 4), ("qwen3_5", 4), ("gemma3", 0), ("gemma4", 4), ("llava", 4), ("mistral3", 0)],
)
def test_each_family_resumes_and_exports_what_it_trained(inputs, flags, tmp_path, family, lora_rank):
    base, run, chat = save_vision_model(tmp_path / "base", family), flags["output_dir"], inputs[1][0]
    flags |= {"base_model": base, "lora_rank": lora_rank, "train_vision": True, "seq_len": 1024, "preview_tokens": 2}
    call("train", **flags, stop_after_steps=1)
    call("train", **flags)
    loaded = PeftModel.from_pretrained(load_family(base), run) if lora_rank else load_family(run)
    call(
        "train",
        **flags | {"base_model": run, "lora_rank": 0, "global_batch_size": 1, "output_dir": tmp_path / "next"},
        train_steps=1,
    )
    loss, count = plain_loss(loaded, load_processor(run), chat)
    assert read_metrics(tmp_path / "next") == pytest.approx([loss.item() / count], rel=1e-4)


def test_a_model_whose_images_fail_the_probe_takes_the_stock_path(inputs, flags, tmp_path, monkeypatch, caplog):
    from transformers.models.idefics3.modeling_idefics3 import Idefics3Model

    merge = Idefics3Model.inputs_merger
    # The text's embeddings now depend on the image, which no record of one image can hold.
    monkeypatch.setattr(Idefics3Model, "inputs_merger", lambda *args, **named: merge(*args, **named).cumsum(1))
    with caplog.at_level("INFO"):
        call("train", **flags)
    assert "its images enter the language model in a way" in caplog.text
    model, history = trained_plainly(*inputs[:2])
    assert_history(flags["output_dir"], history)
    rows = generated(flags["output_dir"], tmp_path, data_path=str(inputs[2]), max_examples=1)
    assert rows[0]["completions"] == [plain_answer(model, inputs[0], inputs[1][0])]


@slow
def test_the_cache_outlives_a_run_is_keyed_by_what_decides_it_and_keeps_its_limit(inputs, flags, tmp_path, encodings):
    def encoded(**changes):
        before = len(encodings)
        call("train", **flags | {"output_dir": tmp_path / f"run{len(list(tmp_path.iterdir()))}"} | changes)
        return len(encodings) - before

    def files():
        return sorted((tmp_path / "cache" / "towers").glob("*/*.safetensors"))

    flags |= {"global_batch_size": 8, "num_epochs": 2}
    assert (encoded(), encoded()) == (3, 0)
    files()[0].write_bytes(b"damaged")
    assert encoded() == 1
    assert encoded(processor_kwargs="do_normalize=false", lora_rank=2, output_dir=tmp_path / "raw") == 3
    before = len(encodings)
    generated(tmp_path / "raw", tmp_path, data_path=str(inputs[2]))
    assert len(encodings) == before, "the export's processor has the run's settings"
    assert encoded(base_model=save_vision_model(tmp_path / "other", seed=1)) == 3
    limit = 2 * max(file.stat().st_size for file in files())
    for file in files():  # As if they were from yesterday's run.
        os.utime(file, (0, 0))
    assert encoded(processor_kwargs="do_rescale=false", image_cache_gb=limit / 1e9) == 4
    assert len(files()) == 2 and sum(file.stat().st_size for file in files()) <= limit


def test_dpo_has_the_plain_loss_and_encodes_each_image_once(inputs, flags, tmp_path, encodings):
    base, chats, _ = inputs
    pairs = [{"prompt": chat[:-1], "chosen": chat[-1:], "rejected": [answer("no idea")]} for chat in chats]
    own = {name: flags[name] for name in ("base_model", "output_dir", "seq_len")}
    call("train", **DPO | own, data_path=write_records(tmp_path / "pairs.jsonl", pairs))
    model, processor = load_family(base), load_processor(base)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "text_model" in name or "lm_head" in name
    reference = copy.deepcopy(model).requires_grad_(False)

    def margin(model, pair):
        chosen, rejected = (plain_loss(model, processor, pair["prompt"] + pair[side])[0] for side in list(pair)[1:])
        return rejected - chosen

    def mean_loss(model, step):
        margins = torch.stack([margin(model, pair) - margin(reference, pair) for pair in step])
        return -torch.nn.functional.logsigmoid(BETA * margins).mean()

    assert_history(flags["output_dir"], train_reference(model, pairs, loss_of=mean_loss))
    assert len(encodings) == 3


def test_grpo_has_the_plain_gradient_and_encodes_each_image_once(inputs, flags, tmp_path, encodings):
    (base, chats, _), run = inputs, flags["output_dir"]
    (tmp_path / "reward.py").write_text(REWARD)
    records = write_records(tmp_path / "prompts.jsonl", [{"prompt": chat[:-1], "kind": "plain"} for chat in chats[:4]])
    own = {"base_model": base, "output_dir": run, "seq_len": 256, "data_path": records, "max_new_tokens": 2}
    call("train", **GRPO | own, reward=f"{tmp_path}/reward.py:spread", train_steps=1, loss="dapo", beta=0)
    model, processor, total, tokens = load_family(base), load_processor(base), 0, 0
    for chat, row in zip(chats, map(json.loads, (run / "completions.jsonl").read_text().splitlines()), strict=False):
        rewards = torch.tensor(row["rewards"])
        for ids, advantage in zip(row["ids"], (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            prompt = plain_inputs(processor, chat[:-1], prompt=True)
            whole = torch.cat([prompt["input_ids"], torch.tensor([ids])], 1)[:, :-1]
            logits = model(input_ids=whole, pixel_values=prompt["pixel_values"]).logits[0, -len(ids) :]
            total -= advantage * (logits / GRPO["temperature"]).log_softmax(1)[range(len(ids)), ids].sum()
            tokens += len(ids)
    (total / tokens).backward()
    gradients = [p.grad for name, p in model.named_parameters() if "text_model" in name or "lm_head" in name]
    assert read_metrics(run, "grad_norm") == pytest.approx([torch.nn.utils.get_total_norm(gradients).item()], rel=1e-3)
    assert len(encodings) == 3


def plain_answer(model, folder, chat):
    processor = load_processor(folder)
    inputs = plain_inputs(processor, chat[:-1], prompt=True)
    unused = list(range(len(processor.tokenizer), model.config.text_config.vocab_size))
    ids = model.generate(**inputs, max_new_tokens=4, do_sample=False, suppress_tokens=unused)
    return processor.tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def generated(checkpoint, tmp_path, **flags):
    path = tmp_path / "answers.jsonl"
    options = {"max_new_tokens": 4, "dtype": "float32", "device": "cpu"}
    run_generate(GenerateFlags(checkpoint=str(checkpoint), output_path=str(path), **options, **flags))
    return list(map(json.loads, path.read_text().splitlines()))


def test_generate_answers_the_held_out_images_and_writes_rows_that_train(inputs, flags, tmp_path):
    (base, chats, _), run = inputs, flags["output_dir"]
    data_path = write_chats(tmp_path / "three.jsonl", chats[:3])
    call("train", **flags | {"data_path": data_path, "val_set_size": 1}, processor_kwargs=json.dumps(SMALL))
    rows = generated(run, tmp_path, baseline=str(base))
    lines = [int(row["record"].rpartition(":")[2]) for row in rows]
    assert lines in ([1, 2], [3])
    for line, row in zip(lines, rows, strict=True):
        assert row["completions"] == [plain_answer(load_family(run), run, chats[line - 1])]
        assert row["baseline_completions"] == [plain_answer(load_family(base), base, chats[line - 1])]
        assert row["messages"] == chats[line - 1][:-1]


def test_a_stored_episode_names_its_image_by_path(inputs, tmp_path):
    base, chats, _ = inputs
    flags = {"data_path": write_chats(tmp_path / "one.jsonl", chats[:1]), "environment": [f"{__name__}:Quiet"]}
    [row] = generated(base, tmp_path, **flags)
    assert row["episodes"][0][0]["messages"][:-1] == chats[0][:-1] and "user: ⟨image⟩" in answer_texts(row)[0]


class Quiet:
    def reset(self, **_):
        pass


def test_a_generator_may_be_the_first_to_load_the_tower_in_16_bits(inputs):
    assert len(ladle.load(inputs[0], dtype="bfloat16").generate([inputs[1][0][:-1]], 1)) == 1


def test_python_takes_pil_images_and_paths(inputs):
    base, chats, _ = inputs
    image, words = chats[0][0]["content"]
    with_object = [{"role": "user", "content": [{"type": "image", "image": Image.open(image["path"])}, words]}]
    answers = ladle.load(base, dtype="float32").generate([chats[2][:-1], with_object], 4)
    assert answers == [plain_answer(load_family(base), base, chats[at]) for at in (2, 0)]


@slow
def test_python_trains_on_rows_with_pil_images_and_relative_paths(inputs, flags, monkeypatch):
    base, chats, data_path = inputs
    monkeypatch.chdir(data_path.parent)
    rows = [
        {"image": each, "question": "What is it?", "answer": "a cat"} for each in ("cat.png", Image.open("cat.png"))
    ]
    run = ladle.train("sft_llama_fsdp", **flags | {"data_path": rows})
    loss, count = plain_loss(load_family(base), load_processor(base), chats[0])
    assert run.metrics[0]["loss"] == pytest.approx(loss.item() / count, rel=1e-4)


@slow
def test_chat_and_serve_see_images_and_the_server_reads_no_files(inputs):
    import openai

    base, chats, data_path = inputs
    cat, wanted = data_path.parent / "cat.png", plain_answer(load_family(base), base, chats[0])
    words = ("--image", cat, "--prompt", "What is it?", "--max_new_tokens", 4, "--dtype", "float32")
    assert run_script("ladle/__main__.py", "chat", "--checkpoint", base, *words).ok().stdout.strip("\n") == wanted
    with ladle_serve(base, "--dtype", "float32") as url:

        def ask(image):
            content = [{"type": "image_url", "image_url": {"url": image}}, chats[0][0]["content"][1]]
            messages = [{"role": "user", "content": content}]
            return client_of(url).chat.completions.create(
                model=str(base), messages=messages, max_tokens=4, temperature=0
            )

        first, second = (ask(f"data:image/png;base64,{base64.b64encode(cat.read_bytes()).decode()}") for _ in range(2))
        assert first.choices[0].message.content == second.choices[0].message.content == wanted
        assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1
        for refused in (str(cat), cat.as_uri(), f"{url}/cat.png", "data:image/png;base64,AAAA"):
            with pytest.raises(openai.BadRequestError):
                ask(refused)


def test_inspect_data_and_the_plan_count_images(flags, capsys):
    call("inspect_data", **{name: flags[name] for name in ("base_model", "data_path", "shuffle")})
    assert (
        "⟨image cat.png: " in (shown := capsys.readouterr().out) and "3 different images, of 12 to 20 tokens" in shown
    )
    memory = []
    for more in ({"ignore_keys": "image"}, {}, {"train_vision": True}):
        call("train", **flags | more, dry_run=True)
        memory += json.loads((plan := capsys.readouterr().out).splitlines()[-1])["memory_bytes"]
        assert ("images: up to 20 tokens each" in plan) == ("ignore_keys" not in more)
    assert memory[0] < memory[1] < memory[2]


def test_flags_for_images_that_would_do_nothing_are_refused(flags, tmp_path):
    for changes, message in (
        ({"processor_kwargs": "longest_edge=8"}, '"longest_edge" is not one of .*size'),
        ({"train_vision": True, "ignore_keys": "image"}, "the data has no images"),
        ({"train_vision": True, "lora_rank": 4, "lora_targets": "gate_proj,x"}, "has no x"),
        ({"train_vision": True, "lora_rank": 4, "lora_targets": "o_proj"}, "the tower has no o_proj"),
        ({"base_model": save_tiny_model(tmp_path / "text")}, "chats.jsonl:1: .*not text"),
        ({"base_model": tmp_path / "text", "train_vision": True}, "for a model that sees images"),
    ):
        with pytest.raises(UserError, match=message):
            call("train", **flags | changes)


@slow
def test_the_page_runs_as_written(inputs, tmp_path, monkeypatch):
    """With a tiny model, and four made-up receipts."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "receipts/images").mkdir(parents=True)
    page = dict(blocks((ROOT / "docs/images.md").read_text()))
    for number in range(100, 104):
        save_picture(tmp_path / f"receipts/images/{number}.jpg", number)
    lines = [page["json"].replace("100", str(number)) for number in range(100, 104) for _ in range(4)]
    (tmp_path / "receipts/questions.jsonl").write_text("".join(lines))
    commands = page["bash"].replace("\\\n", "").replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(inputs[0]))
    for line in commands.replace("1024", "8").splitlines()[1:]:
        result = run_script("ladle/__main__.py", *shlex.split(line)[1:], cwd=tmp_path).ok()
        if line.startswith("ladle generate"):
            assert "reward_difference" in json.loads(result.stdout.splitlines()[-1])
    assert len((tmp_path / "answers.jsonl").read_text().splitlines()) == 4
    assert read_metrics(tmp_path / "runs/receipts", "eval_loss")


@slow
def test_a_teacher_sees_the_images_that_its_student_sees(inputs, flags, tmp_path):
    flags = {name: value for name, value in flags.items() if name != "preview_tokens"} | {"train_steps": 1}
    teacher = save_vision_model(tmp_path / "teacher", seed=1)
    call("train", "distill", **flags | {"global_batch_size": 1}, teacher_model=teacher, on_policy=0)
    processor, chat = load_processor(teacher), inputs[1][0]
    whole, start = plain_inputs(processor, chat), plain_inputs(processor, chat[:-1], True)["input_ids"].shape[1]
    ours, theirs = (
        load_family(each)(**whole).logits[0, start - 1 : -2, : len(processor.tokenizer)].log_softmax(1)
        for each in (inputs[0], teacher)
    )
    expected = (ours.exp() * (ours - theirs)).sum(1).mean().item()
    assert read_metrics(flags["output_dir"]) == pytest.approx([expected], rel=1e-3)


@slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_on_the_simulated_gpu_only_transformers_code_waits(flags, tmp_path, family):
    flags |= {"base_model": save_vision_model(tmp_path / "base", family), "device": "cuda", "dtype": "bfloat16"}

    def step():
        from transformers import Qwen3VLModel

        positions = Qwen3VLModel.get_rope_index

        def on_host(model, ids, **named):  # It makes a tensor from a list of tensors, which the simulation cannot.
            return [x.to(ids.device) for x in positions(model, ids.cpu(), **tree_map_only(Tensor, Tensor.cpu, named))]

        with mock.patch.object(Qwen3VLModel, "get_rope_index", on_host):
            return second_step("sft_llama_fsdp", flags | {"image_cache_gb": 0, "lora_rank": 4})

    waits = functions(place for place in on_simulated_gpu(step).waits if "images/tower.py" not in place)
    assert waits.pop("Totals.take") == 1
    # Qwen3-VL's own code indexes with a boolean mask, twice in each of the two layers that get further features.
    assert waits == ({"run_body": 4, "ParallelModel.forward_backward": 6} if family == "qwen3_vl" else {})


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
@pytest.mark.parametrize("train_vision", [False, True])
def test_a_gpu_gives_the_cpus_losses_and_gradient_norms(flags, tmp_path, family, train_vision):
    flags |= {"base_model": save_vision_model(tmp_path / "base", family), "train_vision": train_vision}
    for device in ("cpu", "cuda"):
        call("train", **flags | {"device": device, "output_dir": tmp_path / device}, num_epochs=2)
    for key, values in history_of(tmp_path / "cuda").items():
        assert values == pytest.approx(history_of(tmp_path / "cpu")[key], rel=5e-3), key
