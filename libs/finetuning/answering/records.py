"""The records that `ladle generate` answers, and their prompts for one model.

Training data is shuffled, and loses the records that do not fit. Here every record keeps its place, so that row N of
the output belongs to record N, and two models with different tokenizers can be compared record by record.
"""

import logging
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from libs.data import ChatOptions, ChatTemplate, Prompt, parse_sources
from libs.data.chat.items import Item, Skipped, read_items, with_numbers
from libs.data.chat.options import Kind
from libs.data.chat.report import SourceTable, Tally
from libs.data.chat.tokenizing import NO_PROMPT, RecordTokenizer
from libs.data.files.opening import file_form
from libs.data.files.records import Record
from libs.data.files.sources import weights_of
from libs.errors import UserError
from libs.finetuning.evaluation import reload_split
from libs.finetuning.positions import too_long_to_answer
from libs.finetuning.source import ModelSource

logger = logging.getLogger(__name__)


def file_records(data_path: str, options: ChatOptions, limit: int | None) -> list[Item | Skipped]:
    """The first `limit` records in `data_path`, or all."""
    sources = parse_sources(data_path, split="validation")
    if weights_of(sources):
        raise UserError("--data_path takes no weights here, since each record is answered once.")
    files = [file for source in sources for file in source.files]
    if not (records := list(islice(read_items(files, options.columns.values()), limit))):
        raise UserError(f"{data_path} has no records.")
    items = [item for item in records if isinstance(item, Item)]
    text_keys = {key for item in items for key in item.text_keys()}
    for item in items:
        item.record.data.update(with_numbers(item.record.data, text_keys))
    return records


def held_out_records(source: ModelSource, limit: int | None) -> list[Item | Skipped]:
    """The records that a run's --val_set_size held out, in the order of their files. `limit` takes a sample."""
    stored = source.run_settings
    if stored.get("general_weight"):
        raise UserError(f"--data_path is needed: {source.run_dir} mixed its data with a --general_weight.")
    options: dict[str, Any] = {name: stored[name] for name in ("plain_text", "max_new_tokens") if name in stored}
    options["optional_prompt"] = bool(stored.get("environment") or stored.get("agent"))
    data = reload_split(source, kind=kind_of_run(source), keep_prompts=True, **options)
    assert data.dev is not None
    examples = data.dev.head(limit or len(data.dev))
    prompts, items, is_table = data.prompts(examples), [], {}
    for index in np.lexsort(examples.records.T[::-1]).tolist():
        prompt = prompts[index]
        file, _, line = prompt.where.rpartition(":")
        if file not in is_table:
            is_table[file] = Path(file).is_file() and file_form(Path(file)) in ("csv", "excel")
        items.append(Item.of(Record(prompt.record, file, int(line)), 0, is_table[file]))
    return list(items)


def kind_of_run(source: ModelSource) -> Kind:
    """How a run read its records."""
    if source.kind == "dpo":
        return "labels" if source.run_settings.get("loss") == "kto" else "pairs"
    return "prompts" if source.kind == "grpo" or source.run_settings.get("on_policy") == 1 else "answers"


def prompts_of(
    records: list[Item | Skipped], options: ChatOptions, source: ModelSource, template: ChatTemplate, name: str
) -> tuple[list[Prompt | Skipped], set[str]]:
    """Each record's prompt for the model `name`, and the keys from --columns that some record has."""
    tokenizer = RecordTokenizer(options, template)
    prompts: list[Prompt | Skipped] = []
    findings, columns_seen = Tally(), set()
    for item in records:
        try:
            chunk = tokenizer.encode_chunk([item])
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        columns_seen |= chunk.seen["columns"]
        for finding in chunk.findings:
            findings.add(finding)
        if isinstance(item, Skipped) or chunk.faults:
            prompts.append(_bad(*chunk.faults[0], options.skip_bad_records))
        elif not chunk.candidates:
            prompts.append(Skipped(item.record.where, "it is marked as not to be trained on"))
        else:
            prompt = Prompt.parse(chunk.arrays["prompts"].tobytes(), item.record.where)
            if options.answer_turn == "tool_call" and not prompt.reference_calls:
                prompts.append(Skipped(prompt.where, "it has no turn that calls a tool"))
            elif fault := _fault_of(prompt, source, tokenizer.token_limit):
                prompts.append(_bad(prompt.where, f"for {name}, {fault}", options.skip_bad_records))
            else:
                prompts.append(prompt)
    if noticed := [finding for finding in findings if finding.kind != "left out"]:
        table = SourceTable(name, [f"The records, as {name} reads them:"], is_one_file=False)
        table.add(noticed)
        logger.info("%s", table)
    return prompts, columns_seen


def _fault_of(prompt: Prompt, source: ModelSource, limit: int | None) -> str | None:
    if not prompt.ids:
        return NO_PROMPT
    if limit and len(prompt.ids) > limit:  # These ids may be only its start.
        return f"its prompt has over {limit:,} tokens, which is too long for the model"
    if max(prompt.ids) >= source.base.config.vocab_size:
        return f"its prompt has the token id {max(prompt.ids)}, which has no row in the model's embedding"
    return too_long_to_answer(source.base, len(prompt.ids))


def _bad(where: str, cause: str, skip: bool) -> Skipped:
    if not skip:
        raise UserError(f"{where}: {cause.rstrip('.')}. Fix it, or pass --skip_bad_records to leave it unanswered.")
    return Skipped(where, cause.rstrip("."))
