"""Answer a file of prompts, score the answers, and compare them with another model's.

The output has one JSON object for each record, in the order of the input. The last line of standard output is a summary
in JSON. If the command is interrupted, run it again to continue. --nproc N splits the prompts over N processes, usually
one per GPU. `ladle report OUTPUT_PATH` shows the answers as a web page.
"""

import hashlib
import json
import logging
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from libs.data import ChatOptions, Prompt
from libs.data.builtin import blank_records
from libs.data.chat.items import Item, Skipped
from libs.data.chat.options import Kind
from libs.data.files.records import Record
from libs.data.files.sources import fingerprint_files
from libs.errors import UserError
from libs.finetuning.answering.best import require_free, write_best
from libs.finetuning.answering.file import AnswerFile, read_rows
from libs.finetuning.answering.flags import GenerateFlags
from libs.finetuning.answering.records import file_records, held_out_records, kind_of_run
from libs.finetuning.answering.respondent import CONTEXT_KEYS, SAMPLING_FLAGS, Respondent
from libs.finetuning.answering.summary import BASELINE, summarize
from libs.finetuning.reward_model import open_rewards
from libs.finetuning.rewarding import EpisodeFlags
from libs.finetuning.source import ModelSource
from libs.generation import Rewards
from libs.parallel import Mesh
from libs.training.flags.chat import ImageFlags
from libs.training.run.file import STAMP_KEY
from libs.training.run.metrics import Row

logger = logging.getLogger(__name__)

_BLANK_RECORDS = 100
_OF_THE_RECORD = (STAMP_KEY, "record", "prompt", "reference", "skipped", *CONTEXT_KEYS)


def run_generate(flags: GenerateFlags) -> None:
    """What `ladle generate` does."""
    rewards, episodes = open_rewards(flags), flags.open_episodes(flags.timeout_minutes)
    if flags.keep_best and episodes.has_environment and not (flags.reward or episodes.has_reward):
        raise UserError("--keep_best needs --reward, since the environment has no get_reward().")
    mesh = Mesh.from_env(flags.device)
    with mesh.main_first():  # Rank 0 downloads the models, and the other ranks then find them in the cache.
        source = ModelSource.open(flags.checkpoint, flags.base_model, flags.trust_remote_code)
        other = ModelSource.open(flags.baseline, None, flags.trust_remote_code) if flags.baseline else None
    source.read_images_with(ImageFlags(fetch_images=flags.fetch_images))  # The split needs the run's own processor.
    records, options = _records(source, flags)
    for each in filter(None, (source, other)):
        each.read_images_with(flags)
    model = Respondent(flags.checkpoint, source, records, options, flags, episodes)
    baseline = Respondent(str(flags.baseline), other, records, options, flags, episodes) if other else None
    _skip_together([model, baseline] if baseline else [model])
    rewards.check([prompt for prompt in model.prompts if isinstance(prompt, Prompt)], episodes.has_environment)
    if not episodes and any(map(source.run_settings.get, ("tools", "environment", "agent"))):
        logger.warning("This run trained on episodes. To evaluate those, give its --tools, --environment or --agent.")

    # The baseline answers first, into a file of its own. So the output's rows are complete when they are written.
    path = Path(flags.output_path).expanduser()
    best_path = Path(flags.keep_best).expanduser() if flags.keep_best else None
    side_path = path.with_name(f"{path.name}.baseline")
    with ExitStack() as stack:
        output = side = None
        if mesh.is_main:
            stamp = _stamp(model, baseline, flags, rewards, mesh)
            output = stack.enter_context(closing(AnswerFile(path, stamp)))
            if best_path and output.rows < len(records):
                require_free(best_path)
            if baseline and output.rows < len(records):
                side = stack.enter_context(closing(AnswerFile(side_path, stamp)))
        done, side_done = mesh.broadcast((output.rows if output else None, side.rows if side else None))
        if done or side_done:
            logger.info("%s has %d of its %d rows from an earlier launch.", path, done, len(records))

        if baseline and side_done is not None:
            for rows in baseline.rows(side_done, rewards, mesh):
                if side:
                    side.append(rows)
        of_baseline = islice(read_rows(side_path), done, None)
        for rows in model.rows(done or 0, rewards, mesh):
            if output:
                output.append([_joined(row, next(of_baseline)) for row in rows] if side else rows)
    if mesh.is_main:
        if side:
            side_path.unlink()
        kept = {"kept": write_best(read_rows(path), best_path, flags.min_reward)} if best_path else {}
        _report(summarize(read_rows(path)) | kept, model, flags)


def _records(source: ModelSource, flags: GenerateFlags) -> tuple[list[Item | Skipped], ChatOptions]:
    """The records to answer, and how to read them."""
    inherited = {"system", "columns", "ignore_keys", "plain_text"} & source.run_settings.keys() - flags.model_fields_set
    options = flags.chat_options(None, keep_prompts=True, **{name: source.run_settings[name] for name in inherited})
    # A fine-tuning run's own records are read as it read them, so that the turns are those behind its eval_reward.
    is_training_data = not flags.data_path and kind_of_run(source) == "answers" and not options.plain_text
    kind: Kind = "answers" if is_training_data else "prompts"
    options = replace(options, kind=kind, optional_prompt=flags.writes_prompts)
    if data_path := flags.data_path or source.settings.dev_path:
        return file_records(data_path, options, flags.max_examples), options
    holds_out_tasks = source.kind in ("grpo", "distill") and source.settings.val_set_size
    if flags.writes_prompts and not holds_out_tasks:
        blank = blank_records()[: flags.max_examples or _BLANK_RECORDS]
        return [Item.of(Record(data, "built-in task", data["index"] + 1)) for data in blank], options
    if not source.settings.val_set_size:
        raise UserError(f"--data_path is needed: {flags.checkpoint} is not a run that held out examples.")
    return held_out_records(source, flags.max_examples), options


def _skip_together(respondents: list[Respondent]) -> None:
    """A record that one model cannot answer is skipped for both, so that their means are over the same records."""
    skipped = []
    for index, prompts in enumerate(zip(*(each.prompts for each in respondents), strict=True)):
        if found := next((prompt for prompt in prompts if isinstance(prompt, Skipped)), None):
            skipped.append(found)
            for each in respondents:
                each.prompts[index] = found
    if not skipped:
        return
    cause, count = Counter(each.cause for each in skipped).most_common(1)[0]
    example = f"{next(each.where for each in skipped if each.cause == cause)}: {cause}"
    if len(skipped) == len(respondents[0].prompts):
        raise UserError(f"None of the {len(skipped):,} record(s) can be answered. For example, {example}.")
    logger.warning(
        "%s record(s) get no answer, and their rows say why. %s of them are like %s.",
        *(f"{len(skipped):,}", f"{count:,}", example),
    )


def _stamp(
    model: Respondent, baseline: Respondent | None, flags: GenerateFlags, rewards: Rewards, mesh: Mesh
) -> dict[str, Any]:
    prompts = hashlib.sha256()
    for each in filter(None, (model, baseline)):
        prompts.update(repr(each.sampling.stop_ids).encode())
        for prompt in each.prompts:
            facts = [prompt.ids, prompt.reference, prompt.record] if isinstance(prompt, Prompt) else None
            prompts.update(json.dumps(facts).encode())
    settings = {
        "checkpoint": model.source.fingerprint(),
        "baseline": baseline and baseline.source.fingerprint(),
        **flags.model_dump(include={*SAMPLING_FLAGS, "num_samples", "answer_turn", "reward", "reward_weights"}),
        **flags.model_dump(include=set(EpisodeFlags.model_fields) if flags.has_episodes else set()),
        "dtype": str(flags.dtype_on(mesh.device)).removeprefix("torch."),
        "prompts": prompts.hexdigest()[:16],
    }
    settings |= flags.model_dump(include={"processor_kwargs"}) if flags.processor_kwargs else {}
    names = {"checkpoint": flags.checkpoint, "baseline": flags.baseline, "records": len(model.prompts)}
    return names | {
        "settings": settings,
        "reward_code": fingerprint_files(rewards.source_files() + model.episodes.source_files()),
    }


def _joined(row: Row, of_baseline: Row) -> Row:
    return row | {BASELINE + key: value for key, value in of_baseline.items() if key not in _OF_THE_RECORD}


def _report(summary: dict[str, Any], model: Respondent, flags: GenerateFlags) -> None:
    if share := summary["truncated"]:
        logger.info("%.0f%% of the answers were cut off before the model ended them.", 100 * share)
    if flags.reward and "reward" not in summary:
        logger.warning("The reward functions returned None for every answer.")
    if interval := summary.get("reward_difference_ci95"):
        logger.info(
            "The reward is %.3f, and the baseline's %.3f. The difference is %+.3f (95%% interval: %+.3f to %+.3f).",
            *(summary["reward"], summary["baseline_reward"], summary["reward_difference"], *interval),
        )
    speed = model.new_tokens / model.seconds if model.seconds else 0.0
    print(json.dumps(summary | {"tokens_per_s": speed}))
