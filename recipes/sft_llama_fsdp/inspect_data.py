"""Show the data as training will see it: a few examples with the trained tokens marked, and their lengths.

It takes train.py's presets, and its flags for the tokenizer, the data and the batch, so that what you inspect is
what you train on. It loads no weights.
"""

import json
import re
from itertools import groupby
from typing import Any

import numpy as np
from pydantic import NonNegativeInt
from rich.console import Console
from rich.text import Text

from config import Settings
from data import load_data
from libs.data import Batching, Branch
from libs.finetuning import ModelSource
from libs.training import ChatFlags, main

_BINS, _BAR_WIDTH = 12, 50
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SHAPE_THE_DATA = {
    *("base_model", "trust_remote_code", "lora_adapter", "smart_embedding", "data_path", "dev_path", "val_set_size"),
    *("relation_prompt", "max_per_relation", "random_concat_ratio", "seq_len", "seed", "shuffle", "examples"),
    *("global_batch_size", "micro_batch_size", "gradient_accumulation_steps"),
}


class InspectSettings(Settings):
    examples: NonNegativeInt = 3
    """How many examples to show. They are the first that training reads."""

    def unused(self) -> dict[str, str]:
        idle = type(self).model_fields.keys() - _SHAPE_THE_DATA - ChatFlags.model_fields.keys()
        return dict.fromkeys(sorted(idle), "it does not change the data") | super().unused()


def inspect_data(settings: InspectSettings) -> None:
    source = ModelSource(settings, weights=False)
    data, _ = load_data(settings, source.tokenizer)
    size = settings.batch_size_on(ranks=1)
    batching = Batching(size, settings.micro_batch_size, settings.seq_len, settings.seed, settings.shuffle)
    batches = data.train.batches(batching)

    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    steps = range(1, min(len(batches), -(-settings.examples // size)) + 1)
    for index in [index for step in steps for index in batches.indices(step)][: settings.examples]:
        for number, branch in enumerate(data.train[index], 1):
            part = f", branch {number} of {branch.parts}" if branch.parts > 1 else ""
            title = f"example {index + 1}{part}: {len(branch.ids)} tokens, {branch.trained.sum()} ⟦trained⟧"
            console.rule(title, align="left")
            console.print(highlighted(branch, source.tokenizer))

    lengths = data.train.lengths
    console.rule("tokens in an example", align="left")
    console.print(histogram(lengths))
    console.print(data.summary())
    console.print(batches.describe_sharing())
    result = {
        "examples": len(lengths),
        "dev_examples": len(data.dev or ()),
        "mean_tokens": round(float(lengths.mean()), 1),
        "max_tokens": int(lengths.max()),
        "fingerprint": data.train.fingerprint,
    }
    print(json.dumps(result))


def highlighted(branch: Branch, tokenizer: Any) -> Text:
    """Trained runs get brackets as well as colour, which a pipe or a log would lose."""
    text, ids, stop, shown = Text(), branch.ids.tolist(), 0, 0
    for trained, run in groupby(branch.trained):
        stop += len(list(run))
        # Decoded from the start, since a piece on its own can lose its leading space.
        decoded = tokenizer.decode(ids[:stop], clean_up_tokenization_spaces=False)
        piece = _CONTROL.sub(lambda match: repr(match[0])[1:-1], decoded[shown:])
        text.append(f"⟦{piece}⟧" if trained else piece, style="bold green" if trained else "dim")
        shown = len(decoded)
    return text


def histogram(lengths: np.ndarray) -> str:
    least = int(lengths.min())
    width = -(-(int(lengths.max()) - least + 1) // _BINS)
    counts = np.bincount((lengths - least) // width)
    bars = np.ceil(counts / counts.max() * _BAR_WIDTH).astype(int)
    return "\n".join(
        f"{least + at * width:>7,} to {least + (at + 1) * width - 1:<7,} {count:>9,} {'█' * bar}"
        for at, (count, bar) in enumerate(zip(counts, bars, strict=True))
    )


if __name__ == "__main__":
    main(inspect_data, InspectSettings)
