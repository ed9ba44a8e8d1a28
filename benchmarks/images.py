"""LoRA on SmolVLM-256M's language model in bf16, with images at a longest side of 1,024, against TRL's SFTTrainer.

A step has 16 questions. The first step is a warm-up with one image, and the second is timed. TRL does the same work
in every epoch, so its one step is also the peer of Ladle's later epochs. A CPU uses the real model and scanned
receipts. A GPU uses random weights and images of the same sizes.
"""

import json
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Bench, Measurement, Report
from benchmarks.inputs import data_file
from benchmarks.post_training import Work, _peer_arguments, _run_recipe, _write
from libs.data import load_tokenizer
from libs.kernels.matmul import fastest_matmuls
from libs.models import Pretrained
from libs.training import Run

_MODEL, _BATCH, _RANK = "HuggingFaceTB/SmolVLM-256M-Instruct", 16, 16
_TEMPLATE = (
    "{% for m in messages %}{{ m.role + ':' }}{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def ladle(work: Work, side: int, cache: Path, report: Report) -> None:
    os.environ["LADLE_CACHE"] = str(cache)
    log = Run.log

    def log_and_report(run: Run[Any], step: int, **metrics: Any) -> None:
        log(run, step, **metrics)
        report(metrics["loss"] if step > 1 else 0)  # The warm-up has too few tokens to compare in bf16.

    Run.log = log_and_report  # type: ignore[method-assign, assignment]
    flags = {
        "processor_kwargs": json.dumps({"size": {"longest_edge": side}}),
        "lora_rank": _RANK,
        "dtype": _dtype(side),
    }
    flags["preview_tokens"] = 0
    _run_recipe(
        "sft_llama_fsdp", work, global_batch_size=_BATCH, output_dir=tempfile.mkdtemp(dir=cache.parent), **flags
    )


def trl(work: Work, side: int, report: Report) -> None:
    from datasets import Dataset, Image
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    class Trainer(SFTTrainer):
        def log(self, logs: dict[str, float], *args: Any) -> None:
            report(logs["loss"] if self.state.global_step > 1 else 0)

    def turn(role: str, text: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text}]

    rows = [
        {
            "prompt": turn("user", row["question"]),
            "completion": turn("assistant", row["answer"]),
            "images": row["images"],
        }
        for row in map(json.loads, work.data.read_text().splitlines())
    ]
    folder, dtype = Pretrained(work.model).folder, getattr(torch, _dtype(side))
    processor = AutoProcessor.from_pretrained(folder, size={"longest_edge": side})
    # Otherwise TRL would also train the newline after the stop token, and the losses could not be compared.
    between = "<end_of_utterance>{{ '\\n' if not loop.last or add_generation_prompt }}"
    processor.chat_template = processor.chat_template.replace("<end_of_utterance>\n", between)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(work.device)
    lora = LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules=r".*text_model.*_proj")
    arguments = SFTConfig(**_peer_arguments(work, _BATCH) | {"bf16": dtype == torch.bfloat16}, max_length=None)
    dataset = Dataset.from_list(rows).cast_column("images", [Image(mode="RGB")])
    trainer = Trainer(model, arguments, train_dataset=dataset, processing_class=processor, peft_config=lora)
    with fastest_matmuls(work.device, model):
        trainer.train()


def _dtype(side: int) -> str:
    return "bfloat16" if side == 1024 else "float32"  # The toy size also runs on a CPU without bf16.


def images(is_real: bool, bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, side = Path(name), 32 if bench.toy else 1024
        is_real &= not bench.toy
        model, receipts = (_MODEL, _receipts()) if is_real else _random_inputs(folder, side)
        *receipts, (first, *_) = receipts[: _BATCH + 1]
        warm_up = [first, *[{"images": [], "question": "Hi", "answer": "Hello"}] * (_BATCH - 1)]
        notes: Any = {"tolerance": 1e-3 if bench.toy else 2e-2, "dtype": getattr(torch, _dtype(side))}
        for count, target in ((4, "4x"), (1, "1.3x")):
            step = [record for receipt in receipts for record in receipt[:count]][:_BATCH]
            # A CPU is fastest with no padding: TRL then takes one receipt's questions at a time.
            peer_batch = count if bench.device.type == "cpu" else _BATCH
            (own := folder / str(count)).mkdir()
            work = Work(model, _write(str(own), warm_up + step), bench.device, 2, 512, _BATCH, peer_batch, 0)
            ours, title = partial(ladle, replace(work, steps=3), side, own / "cache"), f"{count} question(s) an image"
            sides: Any = {"ladle": ours, "trl": partial(trl, work, side)}
            peer = bench.compare(f"{title}, first epoch", sides, steps=1, target=target, **notes)["sides"]["trl"]
            if count > 1:
                later = replace(bench, results_path=own / "later").compare("", {"ladle": ours}, steps=1)["sides"]
                measured = {key: _measurement(each) for key, each in (later | {"trl": peer}).items()}
                bench.record(f"{title}, later epochs", measured, target="15x", **notes)


def _measurement(side: dict[str, Any]) -> Measurement:
    return Measurement(side["seconds"], side["losses"], round(side["peak_memory_gib"] * 2**30))


def _receipts() -> list[list[dict[str, Any]]]:
    file = data_file(
        "receipts/questions.jsonl", "ICDAR 2019 SROIE as in docs/images.md, from zzzDavid/ICDAR-2019-SROIE"
    )
    records = [json.loads(line) for line in file.read_text().splitlines()]
    records = [{"images": [str((file.parent / each.pop("image")).resolve())]} | each for each in records]
    return [records[start : start + 4] for start in range(0, len(records), 4)]


def _random_inputs(folder: Path, side: int) -> tuple[str, list[list[dict[str, Any]]]]:
    """SmolVLM-256M's shape, or a toy's, and images that it cuts into five tiles."""
    from PIL import Image
    from transformers import AutoImageProcessor, Idefics3Config, Idefics3ForConditionalGeneration, Idefics3Processor

    def sizes(width: int, inner: int, layers: int, heads: int) -> dict[str, int]:
        values = (width, inner, layers, heads) if side == 1024 else (24, 32, 1, 3)
        return dict(
            zip(("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"), values, strict=True)
        )

    tile, path = side // 2, folder / "model"
    text = sizes(576, 1536, 30, 9) | {
        "model_type": "llama",
        "num_key_value_heads": 3,
        "vocab_size": 49280 if side == 1024 else 512,
    }
    path.mkdir()
    settings = {"image_processor_type": "Idefics3ImageProcessor", "max_image_size": {"longest_edge": tile}}
    (path / "preprocessor_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer("bytes").to_transformers()
    tokenizer.chat_template, patch = _TEMPLATE, 16 if side == 1024 else 2
    processor = Idefics3Processor(
        AutoImageProcessor.from_pretrained(path), tokenizer, (tile // patch // 4) ** 2, _TEMPLATE
    )
    processor.save_pretrained(path)
    vision = sizes(768, 3072, 12, 12) | {"image_size": tile, "patch_size": patch}
    config = Idefics3Config(
        text_config=text, vision_config=vision, scale_factor=4, image_token_id=processor.image_token_id, pad_token_id=0
    )
    Idefics3ForConditionalGeneration(config).save_pretrained(path)
    receipts, draw = [], np.random.default_rng(0)
    for number in range(_BATCH + 1):
        Image.fromarray(draw.integers(256, size=(side, side * 3 // 4), dtype="u1")).save(
            file := folder / f"{number}.jpg"
        )
        answers = (str(draw.integers(10**12)) for _ in range(4))
        receipts.append(
            [{"images": [str(file)], "question": f"Field {at}?", "answer": a} for at, a in enumerate(answers)]
        )
    return str(path), receipts


CPU_PARTS = {"images": partial(images, True)}
GPU_PARTS = {"images": partial(images, False)}
