"""The stock path: transformers' own forward, on one sequence at a time. It is slow, and right for any causal model."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from libs.data.forest import Forest, branch_of_tokens, tokens_of_branch

Stock = Callable[[Tensor], tuple[Callable[..., Any], dict[str, Tensor]]]
"""For a sequence's ids, gives transformers' model and its arguments."""


def run_each_alone(
    model: Stock, head: nn.Module, forest: Forest, output: str, temperature: float, earlier: Tensor, *, in_step: bool
) -> Tensor:
    """What `CausalLM.forward` returns for `output`, from one pass through `model` for each branch of `forest`.

    The ids `earlier` come before every branch. With `in_step`, all ranks make the same number of passes.
    """
    branches, device = len(forest.branch_ends), forest.input_ids.device
    passes = torch.tensor(max(branches, 1), device=device)  # A padding forest still has one token and one target.
    if in_step and dist.is_initialized():
        dist.all_reduce(passes, dist.ReduceOp.MAX)

    # `wanted` lists the tokens of the row whose results are needed, and `owners` the branch that computes each.
    of_trained = output in ("loss", "log_probs")
    if of_trained:
        wanted, owners = forest.target_positions[forest.trained_targets], forest.trained_branches
    elif output == "scores":
        wanted, owners = forest.branch_ends, torch.arange(branches, device=device)
    else:
        wanted = forest.target_positions if output == "logits" else torch.arange(len(forest), device=device)
        owners = branch_of_tokens(forest)[wanted]

    results = []
    for branch in range(int(passes)):
        # A rank that is out of branches runs a dummy one, and selects nothing from it. That empty result still joins
        # the others, so that the collectives of the backward pass match too.
        ids = forest.input_ids[tokens_of_branch(forest, branch)] if branch < branches else forest.input_ids[:1] * 0
        mine = owners == branch
        result = _run(model, head, torch.cat([earlier, ids]), output)
        result = result.index_select(0, forest.position_ids[wanted[mine]] + len(earlier))
        if output != "hidden":
            result = result.float() if temperature == 1 else result.float() / temperature
        if of_trained:
            result = -F.cross_entropy(result, forest.target_ids[forest.trained_targets[mine]], reduction="none")
        results.append(result)
    joined = torch.cat(results)
    if output == "scores":
        return joined[:, 0]
    if of_trained:  # Trained tokens are listed branch after branch already.
        return -joined.sum() if output == "loss" else joined
    return joined.index_select(0, owners.argsort(stable=True).argsort())


def _run(model: Stock, head: nn.Module, ids: Tensor, output: str) -> Tensor:
    """ids: [length] -> the logits, or the head's input or output, for at least those tokens."""
    if len(ids) == 1:  # Some models take a single token for a step of generation, which runs other code.
        ids = ids.repeat(2)
    seen: dict[str, Tensor] = {}
    forward, arguments = model(ids)
    with head.register_forward_hook(lambda _, args, result: seen.update(hidden=args[0], scores=result)):
        logits = forward(**arguments, use_cache=False).logits
    return seen.get(output, logits).flatten(0, -2)
