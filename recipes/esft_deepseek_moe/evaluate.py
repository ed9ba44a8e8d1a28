"""Print the loss of a base model, or of a base and an adapter, on a data file, as one line of JSON.

The original's evaluation rows, {"prompt", "answers"}, are also answered greedily and scored by exact match.
"""

import json
import logging
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from libs.data import BadRecords, Batching, ChatData, RecordError, parse_sources, read_records
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import MoeLM, generate
from libs.parallel import Mesh
from libs.training import ChatFlags, ComputeType, KernelChoice, choose_dtype, main, mean_loss
from model import base_of, open_adapter, open_base, tokenizer_of

logger = logging.getLogger(__name__)

_EXAMPLES_AT_A_TIME = 32


class EvaluateFlags(ChatFlags):
    base_model_path: str | None = None
    """A mixture of experts: a folder, or a name on the Hugging Face Hub. An adapter of Ladle's names its own."""
    adapter_dir: str | None = None
    """An adapter, a run or one of its checkpoints. Without it, the base model is evaluated."""
    data_path: str
    """Files, folders or globs: any training format, or the original's evaluation rows."""
    max_examples: PositiveInt | None = None
    """Evaluate only the first so many."""
    max_new_tokens: NonNegativeInt = 512
    """The longest answer to an evaluation row. With 0 nothing is generated."""
    output_path: str | None = None
    """A JSON Lines file for the evaluation rows, each with its "prediction" and whether that is "correct"."""
    seq_len: PositiveInt = 4096
    """The longest example."""
    micro_batch_size: PositiveInt = 1
    """Rows of --seq_len tokens in a forward pass."""
    ep_size: PositiveInt = 1
    """How many ranks share one copy of the experts."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    dtype: ComputeType = "auto"
    """The compute type."""
    kernels: KernelChoice = "auto"
    """Triton kernels or PyTorch."""


def evaluate(flags: EvaluateFlags) -> None:
    mesh = Mesh.from_env(flags.device, ep=flags.ep_size)
    adapter = open_adapter(flags.adapter_dir) if flags.adapter_dir else None
    base = open_base(base_of(adapter, flags.base_model_path), mesh)
    dtype = choose_dtype(flags.dtype, mesh.device)
    model = MoeLM(base.config, Kernels(flags.kernels, mesh.device), ep=mesh.ep, dtype=dtype, seq_len=flags.seq_len)
    if adapter:
        adapter.apply(model, base)
    data = ChatData(flags.chat_options(flags.data_path), tokenizer_of(base, adapter), convert=as_conversation)
    rows = rows_to_answer(data, flags) if flags.max_new_tokens else []
    if flags.output_path and not rows:
        raise UserError('--output_path would have no effect: only rows with "prompt" and "answers" are answered.')

    model.load(base, mesh.device, adapter.weights if adapter else None)
    examples = data.train.head(flags.max_examples or len(data.train))
    size = _EXAMPLES_AT_A_TIME * mesh.world_size
    batching = Batching(size, flags.micro_batch_size, flags.seq_len, 0, False, mesh.rank, mesh.world_size)
    loss, tokens = mean_loss(model.eval(), examples.batches(batching), mesh, dtype)
    result = {"loss": loss, "examples": len(examples), "tokens": tokens}
    if rows:
        answered = [row | answer(model, data, row, flags.max_new_tokens, mesh) for row in rows]
        result |= {"exact_match": sum(row["correct"] for row in answered) / len(answered), "answered": len(answered)}
        if flags.output_path and mesh.is_main:
            path = Path(flags.output_path).expanduser()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in answered), encoding="utf-8")
    if mesh.is_main:
        print(json.dumps(result))


def as_conversation(record: dict[str, Any]) -> dict[str, Any]:
    """An evaluation row as its prompt and its first answer. Any other record stays as it is."""
    if not _is_row(record):
        return record
    prompt, answers = record["prompt"], _answers(record)
    if not isinstance(prompt, str) or not answers:
        raise RecordError('an evaluation row needs a "prompt" that is text, and at least one of "answers"')
    # The original's prompts come rendered. The template puts that back, or whatever this model expects instead.
    if prompt.startswith("User: ") and prompt.rstrip().endswith("\n\nAssistant:"):
        prompt = prompt.rstrip().removeprefix("User: ").removesuffix("\n\nAssistant:")
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answers[0]}]}


def rows_to_answer(data: ChatData, flags: EvaluateFlags) -> list[dict[str, Any]]:
    """The evaluation rows that are whole within --seq_len. The loss has already counted the others in the log."""
    rows = []
    files = [file for source in parse_sources(flags.data_path) for file in source.files]
    for record in read_records(files, BadRecords(flags.skip_bad_records)):
        try:
            if _is_row(record.data) and len(data.encode(record.data)[-1].ids) <= flags.seq_len:
                rows.append(record.data)
        except RecordError:
            continue  # --skip_bad_records is on, or the file would have been refused.
    return rows[: flags.max_examples]


def answer(model: MoeLM, data: ChatData, row: dict[str, Any], length: int, mesh: Mesh) -> dict[str, Any]:
    ids, trained, _ = data.encode(row)[-1]
    tokenizer, prompt = data.template.tokenizer, ids[: trained.argmax()].tolist()
    stop_ids = {data.stop_token_id, tokenizer.eos_token_id}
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
