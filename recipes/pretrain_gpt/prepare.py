"""Tokenize text, JSON Lines, CSV, Parquet or a Hub data set, on all cores and in flat memory.

It writes train.bin, dev.bin and the tokenizer into a folder, which train.py then takes as --train_path.
"""

import json
import time
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from libs.data import Corpus, HubCorpus, corpora_of, load_tokenizer, prepare_folder, train_bpe
from libs.training import Flags, main

_SHORT_NAMES = {"fineweb": "HuggingFaceFW/fineweb", "fineweb-edu": "HuggingFaceFW/fineweb-edu"}


class PrepareFlags(Flags):
    output_dir: str
    """The folder to write. Token files that are there already are never overwritten."""
    train_path: str | None = None
    """Files, folders or globs, separated by commas; by default the built-in text."""
    dataset: str | None = None
    """A data set on the Hugging Face Hub, to stream instead: OWNER/NAME, fineweb or fineweb-edu."""
    dataset_subset: str | None = None
    """Its subset, such as sample-10BT."""
    dataset_split: str = "train"
    """Its split."""
    text_column: str = "text"
    """Where a record holds its text."""
    skip_bad_records: bool = False
    """Count and skip a record without text, rather than refuse the file."""
    tokenizer: str = "r50k_base"
    """bytes, r50k_base, p50k_base, cl100k_base, o200k_base, a .tiktoken file, a transformers name or folder, or
    bpe (trained on the text, to --vocab_size)."""
    vocab_size: PositiveInt | None = None
    """The size of the vocabulary that --tokenizer bpe learns."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """The share of the tokens, from the end, that goes to dev.bin; with 0 there is none."""
    max_tokens: PositiveInt | None = None
    """Stop reading after this many tokens, those of dev.bin included."""
    workers: PositiveInt | None = None
    """Processes that tokenize; by default one for each core."""
    trust_remote_code: bool = False
    """Let a transformers tokenizer run its own code."""

    alternatives = ((("train_path",), ("dataset",)),)

    def unused(self) -> dict[str, str]:
        unused = {} if self.dataset else dict.fromkeys(("dataset_subset", "dataset_split"), "it is for --dataset")
        return unused if self.tokenizer == "bpe" else unused | {"vocab_size": "it is for --tokenizer bpe"}


def prepare(flags: PrepareFlags) -> None:
    started = time.monotonic()
    corpora: list[Corpus]
    if flags.dataset:
        name = _SHORT_NAMES.get(flags.dataset.lower(), flags.dataset)
        corpora = [
            HubCorpus(name, flags.dataset_subset, flags.dataset_split, flags.text_column, flags.skip_bad_records)
        ]
    else:
        corpora = corpora_of(flags.train_path, flags.text_column, flags.skip_bad_records)
    if flags.tokenizer == "bpe":
        tokenizer = train_bpe(corpora, flags.vocab_size)
    else:
        tokenizer = load_tokenizer(flags.tokenizer, trust_remote_code=flags.trust_remote_code)
    train, dev = prepare_folder(
        corpora,
        tokenizer,
        Path(flags.output_dir).expanduser(),
        val_fraction=flags.val_fraction,
        max_tokens=flags.max_tokens,
        workers=flags.workers,
    )
    result = {
        "train_path": str(train.path),
        "dev_path": dev and str(dev.path),
        "train_tokens": train.tokens,
        "dev_tokens": dev.tokens if dev else 0,
        "vocab_size": tokenizer.vocab_size,
        "skipped_records": train.header["skipped_records"],
        "seconds": round(time.monotonic() - started, 2),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(prepare, PrepareFlags)
