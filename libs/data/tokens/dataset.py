"""Turns --train_path and --dev_path into batches. Text is tokenized on first use and kept in the cache."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from libs.data.batches import Batching
from libs.data.files.cache import cache_entry
from libs.data.files.remote import RemoteFile, as_path, for_each
from libs.data.files.sources import Source, log_notes, parse_sources, source_names, weights_of
from libs.data.files.text_files import read_json
from libs.data.tokens.batches import Share, TokenBatches
from libs.data.tokens.documents import BuiltinCorpus, Corpus, FileCorpus
from libs.data.tokens.files import TokenFile, TokenStream, is_token_file
from libs.data.tokens.overlap import warn_of_overlap
from libs.data.tokens.saved import SAVED_FOLDER
from libs.data.tokens.tokenizer import ByteTokenizer, Tokenizer, saved_tokenizer
from libs.data.tokens.validation import HeldOut
from libs.data.tokens.vocabularies import ENCODINGS, load_tokenizer, train_bpe
from libs.data.tokens.writer import DEV_FILE, SOURCES_FILE, TRAIN_FILE, cached_tokens
from libs.errors import UserError

logger = logging.getLogger(__name__)

Paths = str | Path | Sequence[str]
_Content = Corpus | list[TokenFile]

# Token files are compared with the validation data only up to this size, so that a start never reads a huge file.
_COMPARED_TOKENS = 2**26


class TokenData:
    """Pretraining data: token files, text, records with a text column, a weighted mix, or the built-in text.

    If `tokenizer` is not given, Ladle's token files bring the tokenizer that they were written with, and text gets
    `text_tokenizer`. Other token files need no tokenizer, only `vocab_size`.

    If `dev_path` is not given, the validation data is the dev.bin of a folder from prepare.py, or else the last
    `val_fraction` of each source. A script that only evaluates passes `train_path=None` and `evaluation_only=True`.

    `anneal_path` is the mix for a run's last phase. It may have sources of its own, which count for nothing in the
    validation loss. With `mask_documents`, the batches say where each document begins. See `TokenBatches`.

    Every rank may construct this at the same time: one of them tokenizes, and the others wait for it.
    """

    def __init__(
        self,
        train_path: Paths | None,
        dev_path: Paths | None = None,
        *,
        anneal_path: Paths | None = None,
        tokenizer: str | Tokenizer | None = None,
        vocab_size: int | None = None,
        val_fraction: float = 0.0,
        text_column: str = "text",
        skip_bad_records: bool = False,
        trust_remote_code: bool = False,
        text_tokenizer: str = "bytes",
        evaluation_only: bool = False,
        mask_documents: bool = False,
    ) -> None:
        train_sources = [] if train_path is None else parse_sources(train_path, log=False)
        anneal_sources = [] if anneal_path is None else parse_sources(anneal_path, log=False)
        dev_sources = [] if dev_path is None else parse_sources(dev_path, split="validation", log=False)
        if weights_of(dev_sources):
            raise UserError(f"--dev_path {dev_path}: takes no weights, as evaluation reads every window once.")
        if anneal_sources and not train_sources:
            raise UserError("--anneal_path needs --train_path, the mix for the steps before the decay.")
        known = {source.files for source in train_sources}
        sources = [*train_sources, *{one.files: one for one in anneal_sources if one.files not in known}.values()]
        names, places = source_names(sources), [source.files for source in sources]
        self._dev_names = source_names(dev_sources)  # Empty unless the user named the validation data.
        dev_sources = [_prepared(one, DEV_FILE) or _prepared(one, TRAIN_FILE) or one for one in dev_sources]
        prepared_dev = {name: _prepared(source, DEV_FILE) for name, source in zip(names, sources, strict=True)}
        own_dev: dict[str, Source] = {}
        if not dev_sources and (all([*prepared_dev.values()][: len(train_sources)]) or not val_fraction):
            own_dev = {name: source for name, source in prepared_dev.items() if source}
            dev_sources = list(own_dev.values())
            if dev_sources and val_fraction:
                logger.info("Evaluating on %s, so --val_fraction holds nothing out of it.", dev_sources[0].name)
            elif dev_sources and (lacking := [name for name in names if name not in own_dev]):
                logger.warning("The validation loss leaves out %s. Give --val_fraction to cover it.", lacking[0])
        sources = [_prepared(source, TRAIN_FILE) or source for source in sources]
        log_notes([*sources, *dev_sources])

        def content(source: Source) -> _Content:
            if all(for_each(is_token_file, source.files, source.files)):
                return for_each(TokenFile.open, source.files, source.files)
            return FileCorpus(source.name, source.files, text_column, skip_bad_records)

        dev = [content(source) for source in dev_sources]
        train = [content(source) for source in sources] or (dev if evaluation_only else [BuiltinCorpus()])
        self.tokenizer = _choose_tokenizer(tokenizer, text_tokenizer, train, dev, vocab_size, trust_remote_code)
        self.vocab_size = _choose_vocab_size(vocab_size, self.tokenizer, train + dev)
        if mask_documents and not self.tokenizer:
            raise UserError("--mask_documents needs to know the end-of-text token. Give the token files' --tokenizer.")
        self._train, self._dev = list(map(self._stream, train)), list(map(self._stream, dev))
        self._is_text = [isinstance(one, Corpus) for one in train]
        self._names = names or (self._dev_names if evaluation_only else ["builtin"])
        # Each mix is a list of places in `_names`, with their weights.
        self._mix = list(enumerate([source.weight for source in train_sources] or [None] * len(train)))
        self._anneal = [(places.index(source.files), source.weight) for source in anneal_sources]
        self._own_dev = dict(zip(own_dev, self._dev, strict=False))
        self._val_fraction, self._mask_documents = 0.0 if self._dev_names else val_fraction, mask_documents

    def batches(
        self, batching: Batching, *, random_windows: bool = False, same_shape: bool = False
    ) -> tuple[TokenBatches, HeldOut | None]:
        """The training batches, and the validation batches if there is validation data. See `TokenBatches`."""
        train, held_out = list(self._train), dict(self._own_dev)
        for place, name in enumerate(self._names):
            if self._val_fraction and name not in held_out:
                train[place], held_out[name] = self._hold_out(train[place], batching.seq_len + 1)
        mix, anneal = ([Share(self._names[at], train[at], w) for at, w in each] for each in (self._mix, self._anneal))
        weights = {name: weight or len(stream) for name, stream, weight in mix}
        dev = [Share(name, held_out[name], weights.get(name, 0)) for name in self._names if name in held_out]
        if self._dev_names or not any(share.weight for share in dev):
            named = dict(zip(self._dev_names, self._dev, strict=False)) or held_out
            dev = [Share(name, stream, 1 if len(named) == 1 else None) for name, stream in named.items()]
        dev = [part for share in dev for part in _parts(share, batching.seq_len, is_alone=len(dev) == 1)]
        options: dict[str, Any] = {"same_shape": same_shape, "mask_documents": self._mask_documents}
        training = TokenBatches(mix, batching, self.tokenizer, anneal=anneal, random_windows=random_windows, **options)
        return training, HeldOut(dev, batching, self.tokenizer, **options) if dev else None

    def summary(self) -> str:
        """One line about the data, for the log. It also logs a warning if validation documents are trained on."""
        if self._dev_names:
            self._report_overlap()
        parts = [f"{len(stream):,} tokens in {stream.name}" for stream in self._train]
        for mix, what in ((self._mix, "mix"), (self._anneal, "anneal")):
            for place, weight in mix:
                share = f"{weight / sum(each or 0 for _, each in mix):.1%} of" if weight else "in"
                parts[place] += f" ({share} the {what})" if weight or self._anneal else ""
        if self._dev:
            parts.append(f"{sum(map(len, self._dev)):,} to evaluate on")
        elif self._val_fraction:
            parts.append(f"the last {100 * self._val_fraction:g}% held out")
        files = [file for stream in self._train + self._dev for file in stream.files]
        if skipped := sum(file.header.get("skipped_records", 0) for file in files):
            parts.append(f"{skipped:,} bad record(s) skipped")
        tokenizer = f"tokenizer {self.tokenizer.name}" if self.tokenizer else "no tokenizer"
        return f"{', '.join(parts)}; {tokenizer}, vocabulary {self.vocab_size:,}"

    def _report_overlap(self) -> None:
        train, unread = [], []
        budget = _COMPARED_TOKENS - sum(map(len, self._dev))
        for stream, is_text in zip(self._train, self._is_text, strict=True):
            if self.tokenizer and (is_text or len(stream) <= budget):
                budget -= 0 if is_text else len(stream)
                train.append(stream)
            else:
                unread.append(stream.name)
        if unread:
            why = "is too large" if self.tokenizer else "has no --tokenizer to say where documents end"
            logger.info("Not checking whether validation documents are also in %s, which %s.", unread[0], why)
        if train and self.tokenizer:
            # Text is in the cache already. Token files may be used where the cache cannot be written.
            warn_of_overlap(train, self._dev, self.tokenizer.eot_id, cached=any(self._is_text))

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
    """The file `name` (train.bin or dev.bin) as a source, if `source` is a folder in which prepare.py wrote it."""
    path = as_path(source.name) / name
    if source.files != (path.parent,) and path.is_file() and "source" in TokenFile.open(path).header:
        return replace(source, name=str(path), files=(path,), notes=())
    return None


def _parts(share: Share, seq_len: int, is_alone: bool) -> list[Share]:
    """A dev.bin that prepare.py made from several sources, as one share for each. Any other data stays whole."""
    rest, file = share.stream, share.stream.files[0]
    if file.header.get("sources", 1) == 1 or len(rest) != file.tokens:
        return [share]
    parts, listing = [], file.path.with_name(SOURCES_FILE)
    sizes = read_json(listing) if listing.is_file() else None
    if not isinstance(sizes, dict) or sum(size for size in sizes.values() if isinstance(size, int)) != file.tokens:
        raise UserError(f"{listing}: is missing or damaged. It says where each source is in {DEV_FILE}. Copy it again.")
    for name, tokens in sizes.items():
        part, rest = rest.split(tokens)
        if tokens <= seq_len:
            logger.warning("The validation loss leaves out %s: %s has less than one window of it.", name, file.path)
            continue
        weight = share.weight and share.weight * tokens / file.tokens
        parts.append(Share(name if is_alone else f"{share.name}_{name}", part, weight))
    return parts or [share]


def _written_by_ladle(contents: list[_Content]) -> list[TokenFile]:
    return [file for content in contents if isinstance(content, list) for file in content if file.header]


def _choose_tokenizer(
    choice: str | Tokenizer | None,
    text_tokenizer: str,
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
        tokenizer = None if foreign else load_tokenizer(text_tokenizer, trust_remote_code=trust_remote_code)
        if isinstance(tokenizer, ByteTokenizer) and (vocab_size or 0) > 2 * tokenizer.vocab_size:
            logger.warning("The text is read as bytes, which use 257 of the %d ids. See --tokenizer.", vocab_size)
    if text and not tokenizer:
        raise UserError(
            f"{text[0].name}: is text, and must get the same ids as {(own + foreign)[0].path}. "
            "Give the --tokenizer that was used to make that file."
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
    folder = file.path.parent
    if isinstance(folder, RemoteFile):  # Tokenizers load from a local folder.
        remote = (folder / SAVED_FOLDER).find()

        def copy(target: Path) -> None:
            for each in remote:
                (target / each.name).write_bytes(each.read_bytes())

        folder = cache_entry("tokenizers", [(each.url, each.version) for each in remote], copy)
    saved = saved_tokenizer(folder, trust_remote_code)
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
