"""Print a model's loss on a data file and, for a relation file, its micro-F1, as one line of JSON.

A relation is chosen among the valid labels only, as the likeliest. The prompt with every label after it is one
small trie, so a single pass scores them all.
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
from libs.finetuning import ModelSource
from libs.kernels import Kernels
from libs.models import CausalLM
from libs.parallel import Mesh
from libs.training import ChatFlags, ComputeType, KernelChoice, choose_dtype, main, mean_loss, with_progress
from relations import RelationTask, score, score_table

logger = logging.getLogger(__name__)

_EXAMPLES_AT_A_TIME = 32


class EvaluateFlags(ChatFlags):
    checkpoint: str
    """A run's folder, one of its checkpoints, an adapter, or any model's folder or Hub name. A run's own --columns,
    --last_turn_only, --overlong and --chat_template_kwargs are the defaults; --columns "" clears its mapping."""
    data_path: str
    """Files, folders or globs."""
    max_examples: PositiveInt | None = None
    """Evaluate a random sample of this size."""
    seed: NonNegativeInt = 0
    """Decides the sample."""
    relation_prompt: str | None = None
    """listed, short or a text file; by default the prompt that the model was trained with."""
    seq_len: PositiveInt | None = None
    """The longest example; by default the run's."""
    micro_batch_size: PositiveInt = 1
    """Rows of --seq_len tokens in a forward pass."""
    base_model: str | None = None
    """Where a checkpoint's or an adapter's base model is, if it has moved."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    dtype: ComputeType = "auto"
    """The compute type."""
    kernels: KernelChoice = "auto"
    """Triton kernels or PyTorch."""


def evaluate(flags: EvaluateFlags) -> None:
    mesh = Mesh.from_env(flags.device)
    source = ModelSource.open(flags.checkpoint, flags.base_model, flags.trust_remote_code)
    inherited = {"chat_template_kwargs", "last_turn_only", "columns", "overlong"} - flags.model_fields_set
    flags = flags.model_copy(update={name: getattr(source.settings, name) for name in inherited})

    trained = trained_task(source)
    prompt = flags.relation_prompt or ("listed" if trained else source.run_settings.get("relation_prompt", "listed"))
    task = found = RelationTask.of(flags.data_path, prompt)
    if found and trained:
        task = RelationTask(found.prompt if flags.relation_prompt else trained.prompt, trained.labels)
    elif flags.relation_prompt and not found:
        raise UserError(f"--relation_prompt would have no effect: {flags.data_path} is no relation file.")
    options = flags.chat_options(flags.data_path, seq_len=flags.seq_len or source.settings.seq_len)
    data = ChatData(options, source.tokenizer, convert=task)
    # Each example at most once, whatever weights --data_path gives.
    count = flags.max_examples
    examples = data.train.sample(count, flags.seed) if count else data.train.head(len(data.train))

    model = source.load(Kernels(flags.kernels, mesh.device), choose_dtype(flags.dtype, mesh.device), options.seq_len)
    report(model, data, examples, task, found, flags.micro_batch_size, mesh)


def evaluate_held_out(settings: Settings, mesh: Mesh) -> None:
    """What train.py does under --eval_only."""
    source = ModelSource(settings)
    data, task = load_data(settings, source.tokenizer)
    assert data.dev is not None, "the settings have checked that"
    if settings.init_from:
        source = ModelSource.open(settings.init_from, trust_remote_code=settings.trust_remote_code)
    kernels, dtype = Kernels(settings.kernels, mesh.device), choose_dtype(settings.dtype, mesh.device)
    found = RelationTask.of(settings.dev_path or settings.data_path)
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
    """`task` has the labels that may be chosen, and `found` those that the examples have."""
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
    """The right and the chosen label of each example that is about a relation."""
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
    """[branches] The summed log-probability of each one's trained tokens."""
    sequences = [branch.ids for branch in branches]
    capacity = max(batching.micro_batch_size * batching.seq_len, *map(len, sequences))
    scores = np.zeros(len(branches))
    for row in filter(None, pack(sequences, capacity, batching.ranks).rows[batching.rank]):
        forest = Forest.of([branches[index] for index in row])
        logits = model(forest.to(mesh.device), output="logits")
        losses = torch.nn.functional.cross_entropy(logits, forest.target_ids.to(mesh.device), reduction="none")
        pairs = zip(forest.target_positions.tolist(), forest.target_ids.tolist(), strict=True)
        loss_of = dict(zip(pairs, losses.tolist(), strict=True))
        for index, on_branch in zip(row, forest.branch_mask().numpy(), strict=True):
            ids, trained, _ = branches[index]
            predictors = np.flatnonzero(on_branch)[:-1][trained[1:]]
            scores[index] = -sum(loss_of[pair] for pair in zip(predictors, ids[trained], strict=True))
    return np.sum(mesh.gather(scores), axis=0)


def _answer_ids(data: ChatData, label: str) -> list[int]:
    """An answer follows the template's own header, so its tokens are the same after every sentence."""
    ids, trained, _ = data.encode({"text": "a b", "h": {"pos": [0, 1]}, "t": {"pos": [2, 3]}, "relation": label})[-1]
    return ids[trained].tolist()


if __name__ == "__main__":
    main(evaluate, EvaluateFlags)
