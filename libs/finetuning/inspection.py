"""Showing data as training will see it, for the recipes' inspect_data.py."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from libs.data import Batching, Branch, ChatData
from libs.data.chat.dataset import describe_sharing
from libs.data.images.processor import images_of, text_ids
from libs.errors import printable
from libs.finetuning.settings import FinetuneSettings
from libs.training import ChatFlags

_BINS, _BAR_WIDTH = 12, 50
_SHAPE_THE_DATA = {
    *("base_model", "trust_remote_code", "lora_adapter", "smart_embedding", "data_path", "dev_path", "val_set_size"),
    *("processor_kwargs", "fetch_images"),
    *("random_concat_ratio", "seq_len", "seed", "shuffle", "data_version", "reader_version", "max_val_set_size"),
    *("global_batch_size", "micro_batch_size", "gradient_accumulation_steps"),
}


def flags_without_effect_on_data(settings: FinetuneSettings, *others: str) -> dict[str, str]:
    """For `unused()` of a script that only shows data. `others` are the recipe's own flags that do have an effect."""
    idle = type(settings).model_fields.keys() - _SHAPE_THE_DATA - ChatFlags.model_fields.keys() - set(others)
    return dict.fromkeys(sorted(idle), "it does not change the data")


def show_data(data: ChatData, settings: FinetuneSettings, examples: int) -> None:
    """Print the first `examples` that training would read, the lengths of all, and what became of every record."""
    size = settings.batch_size_on(ranks=1)
    batching = Batching(size, settings.micro_batch_size, settings.seq_len, settings.seed, settings.shuffle)
    batches = data.train.batches(batching)

    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    steps = range(1, min(len(batches), -(-examples // size)) + 1)
    for index in [index for step in steps for index in batches.indices(step)][:examples]:
        for part, branch in _named_branches(data, index):
            title = f"example {index + 1}{part}: {len(branch.ids)} tokens, {branch.trained.sum()} ⟦trained⟧"
            console.rule(title, align="left")
            console.print(highlighted(branch, data.template.tokenizer))

    lengths, uncut = data.train.lengths, data.uncut_lengths
    console.rule("tokens in a training example", align="left")
    console.print(histogram(lengths))
    if len(too_long := uncut[uncut > settings.seq_len]):
        fate = "dropped" if settings.overlong == "drop" else "cut or dropped"
        console.rule(f"tokens in an example that was {fate} as too long", align="left")
        console.print(histogram(too_long))
    for_most, for_all = int(np.percentile(uncut, 95, method="inverted_cdf")), int(uncut.max())
    console.print(
        f"--seq_len {settings.seq_len} keeps {len(uncut) - len(too_long):,} of the {len(uncut):,} examples whole. "
        f"--seq_len {for_most} would keep 95% of them, and --seq_len {for_all} all of them."
    )
    console.rule("records", align="left")
    console.print(data.summary())
    console.print(describe_sharing(batches))
    result = {
        "examples": len(lengths),
        "dev_examples": len(data.dev or ()),
        "mean_tokens": round(float(lengths.mean()), 1),
        "max_tokens": int(lengths.max()),
        "overlong_examples": len(too_long),
        "seq_len_for_95_percent": for_most,
        "seq_len_for_all": for_all,
        "fingerprint": data.train.fingerprint,
    }
    print(json.dumps(result))


def _named_branches(data: ChatData, index: int) -> list[tuple[str, Branch]]:
    sides = {"": data.train[index]}
    if data.options.kind in ("pairs", "labels", "ratings"):
        group = data.train.pair(index)
        chosen = sum(group.values["chosen"])
        sides = {", chosen": list(group.branches[:chosen]), ", rejected": list(group.branches[chosen:])}
        if data.forms == {"score"}:
            sides = {f", score {group.values['target'][0]:g}": data.train[index]}
    return [
        (side + (f", sequence {number} of {branch.parts}" if branch.parts > 1 else ""), branch)
        for side, branches in sides.items()
        for number, branch in enumerate(branches, 1)
    ]


def highlighted(branch: Branch, tokenizer: Any) -> Text:
    """The text of `branch`. Trained tokens are in brackets as well as in colour, since a pipe would lose the colour."""
    text, ids, stop, shown, images = Text(), branch.ids.tolist(), 0, 0, images_of(tokenizer)
    kinds = branch.trained.astype(int)
    for _, own in images.spans(branch.ids) if images else ():  # With the tokens between its tiles.
        kinds[own[0] : own[-1] + 1] = -1 - own[0]
    for trained, run in groupby(kinds):
        start, stop = stop, stop + len(list(run))
        # Decode from the start each time, because a piece that is decoded alone can lose its leading space.
        decoded = tokenizer.decode(text_ids(ids[:stop]), clean_up_tokenization_spaces=False)
        if images and trained < 0:
            name, shown = printable(Path(str(images.known[ids[start]].source)).name), len(decoded)
            text.append(f"⟨image {name}: {stop - start} tokens⟩", style="bold cyan")
            continue
        piece = printable(decoded[shown:])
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
