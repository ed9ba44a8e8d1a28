"""From whatever --train_path names to batches. Text is tokenized on first use and kept in the cache."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from libs.data.batches import Batching
from libs.data.files.sources import Source, parse_sources, weights_of
from libs.data.tokens.batches import TokenBatches
from libs.data.tokens.documents import BuiltinCorpus, Corpus, FileCorpus
from libs.data.tokens.files import TokenFile, TokenStream, is_token_file
from libs.data.tokens.tokenizer import ByteTokenizer, Tokenizer, saved_tokenizer
from libs.data.tokens.vocabularies import ENCODINGS, load_tokenizer, train_bpe
from libs.data.tokens.writer import DEV_FILE, TRAIN_FILE, cached_tokens
from libs.errors import UserError

logger = logging.getLogger(__name__)

Paths = str | Path | Sequence[str]
_Content = Corpus | list[TokenFile]


class TokenData:
    """Pretraining data: token files, text, records with a text column, a weighted mix, or the built-in text.

    Without `tokenizer`, it is the one that Ladle's token files were written with, else bytes for text, else
    none: other token files need only `vocab_size`. Without `dev_path`, the dev set is the dev.bin of a folder
    from prepare.py, else the last `val_fraction` of each source. Every rank may construct this at once.
    """

    def __init__(
        self,
        train_path: Paths | None,
        dev_path: Paths | None = None,
        *,
        tokenizer: str | Tokenizer | None = None,
        vocab_size: int | None = None,
        val_fraction: float = 0.0,
        text_column: str = "text",
        skip_bad_records: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        train_sources = [] if train_path is None else parse_sources(train_path)
        dev_sources = [] if dev_path is None else parse_sources(dev_path, split="validation")
        if weights_of(dev_sources):
            raise UserError(f"--dev_path {dev_path}: takes no weights, as evaluation reads every window once.")
        dev_sources = [_prepared(one, DEV_FILE) or _prepared(one, TRAIN_FILE) or one for one in dev_sources]
        prepared_dev = [_prepared(source, DEV_FILE) for source in train_sources]
        if not dev_sources and (all(prepared_dev) or not val_fraction):
            dev_sources = [source for source in prepared_dev if source]
            if dev_sources and val_fraction:
                logger.info("Evaluating on %s, so --val_fraction holds nothing out.", dev_sources[0].name)
        train_sources = [_prepared(source, TRAIN_FILE) or source for source in train_sources]

        def content(source: Source) -> _Content:
            if all(map(is_token_file, source.files)):
                return [TokenFile.open(path) for path in source.files]
            return FileCorpus(source.name, source.files, text_column, skip_bad_records)

        train: list[_Content] = [content(source) for source in train_sources] or [BuiltinCorpus()]
        dev = [content(source) for source in dev_sources]
        self.tokenizer = _choose_tokenizer(tokenizer, train, dev, vocab_size, trust_remote_code)
        self.vocab_size = _choose_vocab_size(vocab_size, self.tokenizer, train + dev)
        self._train, self._dev = list(map(self._stream, train)), list(map(self._stream, dev))
        self._weights = weights_of(train_sources)
        self._val_fraction = 0.0 if dev else val_fraction

    def batches(
        self, batching: Batching, *, random_windows: bool = False, same_shape: bool = False
    ) -> tuple[TokenBatches, TokenBatches | None]:
        """The training batches and, if there is a dev set, its consecutive windows. See TokenBatches."""
        train, dev = self._train, self._dev
        if self._val_fraction:
            splits = [self._hold_out(stream, batching.seq_len + 1) for stream in train]
            train, dev = [head for head, _ in splits], [tail for _, tail in splits]
        return (
            TokenBatches(train, batching, self._weights, random_windows=random_windows, same_shape=same_shape),
            TokenBatches(dev, replace(batching, shuffle=False), same_shape=same_shape) if dev else None,
        )

    def summary(self) -> str:
        """One line for the log."""
        parts = [f"{len(stream):,} tokens in {stream.name}" for stream in self._train]
        if self._weights:
            shares = [weight / sum(self._weights) for weight in self._weights]
            parts = [f"{part} ({share:.1%} of the mix)" for part, share in zip(parts, shares, strict=True)]
        if self._dev:
            parts.append(f"{sum(map(len, self._dev)):,} to evaluate on")
        elif self._val_fraction:
            parts.append(f"the last {100 * self._val_fraction:g}% held out")
        files = [file for stream in self._train + self._dev for file in stream.files]
        if skipped := sum(file.header.get("skipped_records", 0) for file in files):
            parts.append(f"{skipped:,} bad record(s) skipped")
        tokenizer = f"tokenizer {self.tokenizer.name}" if self.tokenizer else "no tokenizer"
        return f"{', '.join(parts)}; {tokenizer}, vocabulary {self.vocab_size:,}"

    def _stream(self, content: _Content) -> TokenStream:
        if isinstance(content, list):
            more = f" and {len(content) - 1} more shard(s)" if len(content) > 1 else ""
            return TokenStream(f"{content[0].path}{more}", content, self.vocab_size)
        assert self.tokenizer
        return TokenStream(content.name, [cached_tokens(content, self.tokenizer)], self.vocab_size)

    def _hold_out(self, stream: TokenStream, window: int) -> tuple[TokenStream, TokenStream]:
        kept = min(int(len(stream) * (1 - self._val_fraction)), len(stream) - window)
        if kept < window:
            raise UserError(
                f"{stream.name}: has {len(stream):,} tokens, too few for one window of --seq_len {window - 1} to "
                "train on and one to hold out. Give more data, a shorter --seq_len, or --val_fraction 0."
            )
        return stream.split(kept)


def _prepared(source: Source, name: str) -> Source | None:
    """One split of a folder that prepare.py wrote."""
    path = Path(source.name).expanduser() / name
    if path.is_file() and "source" in TokenFile.open(path).header:
        return replace(source, name=str(path), files=(path,))
    return None


def _written_by_ladle(contents: list[_Content]) -> list[TokenFile]:
    return [file for content in contents if isinstance(content, list) for file in content if file.header]


def _choose_tokenizer(
    choice: str | Tokenizer | None,
    train: list[_Content],
    dev: list[_Content],
    vocab_size: int | None,
    trust_remote_code: bool,
) -> Tokenizer | None:
    own = _written_by_ladle(train + dev)
    text = [content for content in train + dev if isinstance(content, Corpus)]
    foreign = [content[0] for content in train + dev if isinstance(content, list) and not content[0].header]
    tokenizer: Tokenizer | None
    if isinstance(choice, Tokenizer):
        tokenizer = choice
    elif choice not in (None, "bpe"):
        tokenizer = load_tokenizer(str(choice), trust_remote_code=trust_remote_code)
    elif own and choice in (None, own[0].header["tokenizer"]):
        tokenizer = _tokenizer_of(own[0], trust_remote_code)
    elif choice == "bpe":
        if tokenized := own + foreign:
            raise UserError(f"{tokenized[0].path}: is tokenized already, so a new BPE's ids would not match it.")
        tokenizer = train_bpe([content for content in train if isinstance(content, Corpus)], vocab_size)
    else:
        tokenizer = None if foreign else ByteTokenizer()
        if tokenizer and (vocab_size or 0) > 2 * tokenizer.vocab_size:
            logger.warning("The text is read as bytes, which use 257 of the %d ids. See --tokenizer.", vocab_size)
    if text and not tokenizer:
        raise UserError(
            f"{text[0].name}: is text, and must get the same ids as {(own + foreign)[0].path}. "
            "Give the --tokenizer which that file was made with."
        )
    for file in own:
        signature = tokenizer.signature if tokenizer else own[0].header["tokenizer_signature"]
        if file.header["tokenizer_signature"] != signature:
            raise UserError(
                f"{file.path}: was written with the tokenizer {file.header['tokenizer']}, whose ids are not those "
                f"of this run's {tokenizer.name if tokenizer else own[0].header['tokenizer']}. "
                "Use one tokenizer for all the data, or prepare the file again."
            )
    return tokenizer


def _tokenizer_of(file: TokenFile, trust_remote_code: bool) -> Tokenizer | None:
    saved = saved_tokenizer(file.path.parent, trust_remote_code)
    if saved and saved.signature == file.header["tokenizer_signature"]:
        return saved
    if file.header["tokenizer"] in ("bytes", *ENCODINGS):
        return load_tokenizer(file.header["tokenizer"])
    logger.warning("%s has no tokenizer/ folder beside it. To see samples, give --tokenizer.", file.path)
    return None


def _choose_vocab_size(given: int | None, tokenizer: Tokenizer | None, contents: list[_Content]) -> int:
    if tokenizer and given and given < tokenizer.vocab_size:
        raise UserError(
            f"The vocabulary size {given} is less than the {tokenizer.vocab_size} ids of the tokenizer "
            f"{tokenizer.name}. Raise --vocab_size or leave it out, or choose another --tokenizer."
        )
    if size := given or (tokenizer.vocab_size if tokenizer else None):
        return size
    if own := _written_by_ladle(contents):
        return own[0].header["vocab_size"]
    first = next(content[0] for content in contents if isinstance(content, list))
    raise UserError(f"{first.path}: does not say how many ids its vocabulary has. Give --vocab_size or --tokenizer.")
