"""Print a model's loss as one line of JSON: on a data file or, by default, on the examples that its run held out.

For relation records it also prints micro-F1. The predicted relation is the valid label with the highest likelihood.
All labels follow the same prompt, so the prompt is computed once and a single forward pass scores them all.
"""

import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from rich.console import Console

from config import Settings
from data import load_data, trained_task
from libs.data import Batching, Branch, ChatData, Examples, Forest, pack
from libs.errors import UserError
from libs.finetuning import ModelSource, max_positions, reload_split
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.parallel import Mesh
from libs.training import (
    ChatFlags,
    ComputeFlags,
    choose_dtype,
    main,
    mean_loss,
    with_progress,
)
from relations import RelationTask, score, score_table

logger = logging.getLogger(__name__)

_EXAMPLES_AT_A_TIME = 32
_SEQ_LEN_WITHOUT_A_LIMIT = 32768
# The flags that decide which records are usable, and so which of them --val_set_size held out.
_DECIDE_THE_SPLIT = {*ChatFlags.model_fields, "seq_len", "relation_prompt"} - {"share_prefixes"}


class EvaluateFlags(ChatFlags, ComputeFlags):
    checkpoint: str
    """The model: a run's folder, one of its checkpoints, an adapter, or a transformers model's folder or Hub name.
    For a run, --system, --columns, --ignore_keys, --last_turn_only and --chat_template_kwargs default to the values
    that it was trained with. --columns "" clears that mapping."""
    data_path: str | None = None
    """The data: files, folders or globs. The default is the run's validation data: its --dev_path, or the examples
    that its --val_set_size held out."""
    max_examples: PositiveInt | None = None
    """Evaluate a random sample of this many examples."""
    seed: NonNegativeInt = 0
    """The random seed for that sample."""
    relation_prompt: str | None = None
    """The prompt for relation records: listed, short or a text file. The default is the one used in training."""
    seq_len: PositiveInt | None = None
    """Examples with more tokens than this are dropped or cut, as --overlong says. With --data_path, the default is
    the number of positions that the model has, so that all models are scored on the whole file."""
    micro_batch_size: PositiveInt = 1
    """The number of rows in one forward pass. A row holds as many tokens as in training, or the longest example."""
    base_model: str | None = None
    """The base model of the checkpoint or adapter, if it is no longer where it was during training."""
    trust_remote_code: bool = False
    """Allow transformers to run the Python code that comes with the model."""


def evaluate(flags: EvaluateFlags) -> None:
    mesh = Mesh.from_env(flags.device)
    source = ModelSource.open(flags.checkpoint, flags.base_model, flags.trust_remote_code)
    data_path = flags.data_path or source.settings.dev_path
    if not (data_path or source.settings.val_set_size):
        raise UserError(f"--data_path is needed: {flags.checkpoint} is not a run that held out examples.")

    if data_path:
        data, task, found = read_file(data_path, source, flags)
        examples = data.train.head(len(data.train))  # Each example once, even if --data_path gives weights.
    else:
        if changed := _DECIDE_THE_SPLIT & flags.model_fields_set:
            raise UserError(f"--{min(changed)} could change which examples the run held out. Add --data_path.")
        task = found = trained_task(source)
        data = reload_split(source, task, max_per_label=source.run_settings.get("max_per_relation"))
        assert data.dev is not None
        examples = data.dev
    if flags.max_examples:
        examples = examples.sample(flags.max_examples, flags.seed)

    seq_len = max(int(examples.lengths.max()), min(data.options.seq_len, source.settings.seq_len))
    model = source.load(flags.kernels_on(mesh.device), flags.dtype_on(mesh.device), seq_len)
    report(model, data, examples, task, found, flags.micro_batch_size, mesh)


def read_file(
    data_path: str, source: ModelSource, flags: EvaluateFlags
) -> tuple[ChatData, RelationTask | None, RelationTask | None]:
    """The tokenized file. For relation records, also the task to pose, and the task that has the file's own labels."""
    inherited = {"chat_template_kwargs", "last_turn_only", "columns", "ignore_keys", "system"}
    if not flags.data_path:  # This is the run's --dev_path, so read it exactly as the run did.
        inherited |= {"seq_len", "overlong", "skip_bad_records"}
    flags = flags.model_copy(update=source.settings.model_dump(include=inherited - flags.model_fields_set))
    if flags.last_turn_only:
        logger.info("Only each conversation's last turn is scored. Give --last_turn_only to the models you compare.")

    trained = trained_task(source)
    prompt = flags.relation_prompt or ("listed" if trained else source.run_settings.get("relation_prompt", "listed"))
    task = found = RelationTask.of(data_path, prompt, split="validation")
    if found and trained:
        task = RelationTask(found.prompt if flags.relation_prompt else trained.prompt, trained.labels)
    elif flags.relation_prompt and not found:
        raise UserError(f"--relation_prompt would have no effect: {data_path} is no relation file.")
    seq_len = flags.seq_len or max_positions(source.base) or _SEQ_LEN_WITHOUT_A_LIMIT
    options = flags.chat_options(data_path, seq_len=seq_len, data_split="validation")
    return ChatData(options, source.tokenizer, convert=task), task, found


def evaluate_held_out(settings: Settings, mesh: Mesh) -> None:
    """`train.py --eval_only`: score the model that the run would start from, on the validation data."""
    source = ModelSource(settings)
    data, task = load_data(settings, source.tokenizer)
    assert data.dev is not None, "the settings have checked that"
    if settings.init_from:
        source = ModelSource.open(settings.init_from, trust_remote_code=settings.trust_remote_code)
    kernels, dtype = Kernels(settings.kernels, mesh.device), choose_dtype(settings.dtype, mesh.device)
    found = RelationTask.of(settings.dev_path, split="validation") if settings.dev_path else task
    rows = settings.eval_micro_batch_size or settings.micro_batch_size
    report(source.load(kernels, dtype, settings.seq_len), data, data.dev, task, found, rows, mesh)


def report(
    model: CausalLM,
    data: ChatData,
    examples: Examples,
    task: RelationTask | None,
    found: RelationTask | None,
    rows: int,
    mesh: Mesh,
) -> None:
    """Print the scores. `task` has the labels that the model may choose from, and `found` those in the examples."""
    data.require_vocabulary(model.config.vocab_size)
    batching = Batching(
        _EXAMPLES_AT_A_TIME * mesh.world_size, rows, model.seq_len, 0, False, mesh.rank, mesh.world_size
    )
    loss, tokens = mean_loss(model, examples.batches(batching), mesh, model.dtype)
    result: dict[str, Any] = {"loss": loss, "examples": len(examples), "tokens": tokens}
    if task and found:
        with torch.no_grad(), torch.autocast(mesh.device.type, model.dtype, enabled=model.dtype != torch.float32):
            gold, chosen = choose_relations(model, data, examples, task.labels, found.labels, batching, mesh)
        if unscored := len(examples) - len(gold):
            logger.warning("%d example(s) are cut short or about no relation, so F1 leaves them out.", unscored)
        result |= {"relation_examples": len(gold)} | score(gold, chosen)
    if mesh.is_main:
        if "micro_f1" in result:
            Console(stderr=True).print(score_table(result))
        print(json.dumps(result))


def choose_relations(
    model: CausalLM,
    data: ChatData,
    examples: Examples,
    choices: Sequence[str],
    gold_labels: Sequence[str],
    batching: Batching,
    mesh: Mesh,
) -> tuple[list[str], list[str]]:
    """The correct label and the model's choice, for each example that is a relation record."""
    answers = {label: _answer_ids(data, label) for label in {*choices, *gold_labels}}
    label_of = {tuple(ids): label for label, ids in answers.items()}
    gold, chosen = [], []
    for start in with_progress(range(0, len(examples), batching.global_batch_size), "Relations", mesh):
        branches = []
        for index in range(start, min(start + batching.global_batch_size, len(examples))):
            prompt, answer = examples.prompt(index)
            if tuple(answer) in label_of:
                gold.append(label_of[tuple(answer)])
                sequences = (np.array(prompt + answers[label]) for label in choices)
                branches += [Branch(ids, np.arange(len(ids)) >= len(prompt)) for ids in sequences]
        if branches:
            scores = log_likelihoods(model, branches, batching, mesh).reshape(-1, len(choices))
            chosen += [choices[index] for index in scores.argmax(1)]
    return gold, chosen


def log_likelihoods(model: CausalLM, branches: list[Branch], batching: Batching, mesh: Mesh) -> np.ndarray:
    """[branches] The log-probability of each sequence's answer. The ranks share the work, and all get the result."""
    sequences = [branch.ids for branch in branches]
    capacity = max(batching.micro_batch_size * batching.seq_len, *map(len, sequences))
    scores = np.zeros(len(branches))
    for row in filter(None, pack(sequences, capacity, batching.ranks).rows[batching.rank]):
        forest = Forest.of([branches[index] for index in row]).to(mesh.device)
        scores[row] = forest.sum_per_branch(model(forest, output="log_probs")).cpu().numpy()
    return np.sum(mesh.gather(scores), axis=0)


def _answer_ids(data: ChatData, label: str) -> list[int]:
    """The tokens of a label as an answer. They follow the template's header, so they do not depend on the sentence."""
    ids, trained, _ = data.encode({"text": "a b", "h": {"pos": [0, 1]}, "t": {"pos": [2, 3]}, "relation": label})[-1]
    return ids[trained].tolist()


if __name__ == "__main__":
    main(evaluate, EvaluateFlags)
