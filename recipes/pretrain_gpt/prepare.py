"""Tokenize text files, records (JSON Lines, CSV, Parquet and others) or a Hub data set ahead of training.

    python prepare.py --train_path corpus/ --output_dir tokens
    python train.py --train_path tokens

The output folder gets train.bin, dev.bin and the tokenizer. All cores are used, and memory does not grow with the data.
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
    """The folder to write to. Token files or a tokenizer that are already there are never overwritten."""
    train_path: str | None = None
    """The text to tokenize: files, folders or globs, separated by commas. By default, the built-in text."""
    dataset: str | None = None
    """A data set to stream from the Hugging Face Hub in place of --train_path: OWNER/NAME, fineweb or fineweb-edu."""
    dataset_subset: str | None = None
    """The subset (configuration) of --dataset, such as sample-10BT."""
    dataset_split: str = "train"
    """The split of --dataset to read."""
    text_column: str = "text"
    """The key or column that holds each record's text."""
    skip_bad_records: bool = False
    """Skip and count records that have no text, instead of stopping with an error."""
    tokenizer: str = "r50k_base"
    """bytes, r50k_base, p50k_base, cl100k_base, o200k_base, a .tiktoken file, a transformers name or folder, or
    bpe, which trains a new tokenizer of --vocab_size tokens on the text."""
    vocab_size: PositiveInt | None = None
    """The size of the vocabulary that --tokenizer bpe learns."""
    val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """The fraction of each source, taken from its end, that goes to dev.bin. With 0, no dev.bin is written."""
    max_tokens: PositiveInt | None = None
    """Stop after this many tokens, counting both train.bin and dev.bin."""
    workers: PositiveInt | None = None
    """The number of processes that tokenize. By default, one for each core."""
    trust_remote_code: bool = False
    """Allow a transformers tokenizer to run the Python code that comes with it."""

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
