"""Print the loss of a base model, or of a base and an adapter, as one line of JSON.

The data is a file or, by default, the examples that the adapter's run held out. Records in the format of the ESFT
authors' evaluation files, {"prompt", "answers"}, are also answered by greedy decoding and scored by exact match.
"""

import json
import logging
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from config import Settings
from libs.data import BadRecords, Batching, ChatData, Examples, RecordError, parse_sources, read_records
from libs.errors import UserError
from libs.finetuning import ModelSource
from libs.generation import generate
from libs.models import CausalLM
from libs.parallel import Mesh
from libs.training import ChatFlags, ComputeFlags, main, mean_loss, require_training_data
from task import Task
from toy import open_base

logger = logging.getLogger(__name__)

_EXAMPLES_AT_A_TIME = 32


class EvaluateFlags(ChatFlags, ComputeFlags):
    base_model_path: str | None = None
    """The mixture-of-experts model: a folder, or a Hub name. The default is the one that the adapter names."""
    adapter_dir: str | None = None
    """An adapter, a run's folder or one of its checkpoints. Without this flag, the base model is evaluated."""
    data_path: str | None = None
    """The data: files, folders or globs, in any training format or as {"prompt", "answers"} records. The default is
    the run's validation data: its --dev_path, or the examples that its --val_set_size held out."""
    max_examples: PositiveInt | None = None
    """Evaluate only this many records, from the start of the data."""
    max_new_tokens: Annotated[int, Field(ge=0, le=2**20)] = 512
    """The longest answer to generate for a {"prompt", "answers"} record. With 0, nothing is generated."""
    output_path: str | None = None
    """Write the answered records to this JSON Lines file, each with its "prediction" and whether that is "correct"."""
    seq_len: PositiveInt = 4096
    """Examples in --data_path with more tokens than this are dropped or cut, as --overlong says."""
    micro_batch_size: PositiveInt = 1
    """The size of one forward pass, in rows of --seq_len tokens."""
    ep_size: PositiveInt = 1
    """Expert parallelism: spread the experts over this many ranks."""

    def unused(self) -> dict[str, str]:
        reading = () if self.data_path else (*ChatFlags.model_fields, "seq_len", "max_new_tokens", "output_path")
        return super().unused() | dict.fromkeys(reading, "held-out examples are read as in training. Add --data_path")


def evaluate(flags: EvaluateFlags) -> None:
    output = Path(flags.output_path).expanduser() if flags.output_path else None
    if output and output.exists() and not holds_predictions(output):
        raise UserError(f"--output_path {output} exists, and this script did not write it. Name another file.")
    mesh = Mesh.from_env(flags.device, ep=flags.ep_size)
    if flags.adapter_dir:
        with mesh.main_first():  # Rank 0 downloads the base model, and the others then find it in the cache.
            source = ModelSource.open(flags.adapter_dir, flags.base_model_path)
    elif flags.base_model_path:
        source = open_base(flags.base_model_path, mesh)
    else:
        raise UserError("--base_model_path or --adapter_dir is needed.")
    if flags.data_path:
        options = flags.chat_options(flags.data_path, data_split="validation")
        data = ChatData(options, source.tokenizer, convert=as_conversation)
        examples = data.train
    else:
        data, examples = held_out(source, mesh)
    data.require_vocabulary(source.base.config.vocab_size)
    rows = rows_to_answer(data, flags) if flags.data_path and flags.max_new_tokens else []
    if output and not rows:
        raise UserError('--output_path would have no effect: only rows with "prompt" and "answers" are answered.')

    seq_len, dtype = data.options.seq_len, flags.dtype_on(mesh.device)
    model = source.load(flags.kernels_on(mesh.device), dtype, int(examples.lengths.max()), ep=mesh.ep)
    examples = first(examples, flags.max_examples)
    size = _EXAMPLES_AT_A_TIME * mesh.world_size
    batching = Batching(size, flags.micro_batch_size, seq_len, 0, False, mesh.rank, mesh.world_size)
    loss, tokens = mean_loss(model, examples.batches(batching), mesh, dtype)
    result = {"loss": loss, "examples": len(examples), "tokens": tokens}
    if rows:
        answered = [row | answer(model, source, data, row, flags.max_new_tokens, mesh) for row in rows]
        result |= {"exact_match": sum(row["correct"] for row in answered) / len(answered), "answered": len(answered)}
        if output and mesh.is_main:
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in answered), encoding="utf-8")
    if mesh.is_main:
        print(json.dumps(result))


def held_out(source: ModelSource, mesh: Mesh) -> tuple[ChatData, Examples]:
    """The validation examples of the adapter's run, read with that run's settings."""
    stored, tokenizer = source.run_settings, source.tokenizer
    if not (source.run_dir and source.kind == "esft" and (stored.get("dev_path") or stored.get("val_set_size"))):
        raise UserError("--data_path is needed, unless --adapter_dir is a run that held out examples.")
    settings = Settings.model_validate(stored | {"chat_template": None})  # `tokenizer` already has the run's template.
    if settings.dev_path:
        options = settings.chat_options(
            settings.dev_path, dev_path=None, val_set_size=0, random_concat_ratio=0.0, data_split="validation"
        )
        data = ChatData(options, tokenizer)
        return data, data.train
    task = Task(settings, tokenizer, settings.batching(mesh))
    require_training_data(source.run_dir, task.batches.fingerprint, "--data_path")
    assert task.data.dev is not None
    return task.data, task.data.dev


def first(examples: Examples, records: int | None) -> Examples:
    """The examples among the first `records` records. Overlong records count, so the tokenizer has no say in which."""
    if records and examples.candidates is not None:
        records = int((examples.candidates[:records] >= 0).sum())
        if not records:
            raise UserError("The first --max_examples records are all longer than --seq_len. Raise either flag.")
    return examples.head(records or len(examples))


def holds_predictions(file: Path) -> bool:
    """Whether `file` is empty or is an earlier --output_path, so that it may be replaced."""
    try:
        with file.open("rb") as lines:
            return all({"prediction", "correct"} <= json.loads(line).keys() for line in lines)
    except (OSError, ValueError, AttributeError):
        return False


def as_conversation(record: dict[str, Any]) -> dict[str, Any]:
    """Turn a {"prompt", "answers"} record into a conversation with its first answer. Other records are unchanged."""
    if not _is_row(record):
        return record
    prompt, answers = record["prompt"], _answers(record)
    if not isinstance(prompt, str) or not answers:
        raise RecordError('an evaluation row needs a "prompt" that is text, and at least one of "answers"')
    # The authors' prompts already have DeepSeek's template around them. Remove it, so that this model's is applied.
    if prompt.startswith("User: ") and prompt.rstrip().endswith("\n\nAssistant:"):
        prompt = prompt.rstrip().removeprefix("User: ").removesuffix("\n\nAssistant:")
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answers[0]}]}


def rows_to_answer(data: ChatData, flags: EvaluateFlags) -> list[dict[str, Any]]:
    """The {"prompt", "answers"} records that fit in --seq_len. `ChatData` has already counted the others."""
    rows, sources = [], parse_sources(str(flags.data_path), split="validation", log=False)
    records = read_records([file for source in sources for file in source.files], BadRecords(flags.skip_bad_records))
    for record in islice(records, flags.max_examples):
        try:
            if _is_row(record.data) and len(data.encode(record.data)[-1].ids) <= flags.seq_len:
                rows.append(record.data)
        except RecordError:
            continue  # --skip_bad_records is on, or the file would have been refused.
    return rows


def answer(
    model: CausalLM, source: ModelSource, data: ChatData, row: dict[str, Any], length: int, mesh: Mesh
) -> dict[str, Any]:
    ids, trained, _ = data.encode(row)[-1]
    tokenizer, prompt = data.template.tokenizer, ids[: trained.argmax()].tolist()
    stop_ids = {*source.stop_token_ids, *data.stop_token_ids}
    tokens = generate(model, prompt, mesh, stop_ids=stop_ids, max_new_tokens=length, vocab_size=len(tokenizer))
    text = tokenizer.decode(list(tokens), skip_special_tokens=True).strip()
    return {"prediction": text, "correct": _comparable(text) in map(_comparable, _answers(row))}


def _is_row(record: dict[str, Any]) -> bool:
    return "prompt" in record and ("answers" in record or "raw_answers" in record)


def _answers(row: dict[str, Any]) -> list[str]:
    lists = (row.get(key) or [] for key in ("answers", "raw_answers"))
    answers = [item for given in lists for item in (given if isinstance(given, list) else [given])]
    return [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item in answers]


def _comparable(text: str) -> Any:
    """The paper's intent task answers in JSON, where spacing and the order of keys mean nothing."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict | list) else text.strip()


if __name__ == "__main__":
    main(evaluate, EvaluateFlags)
