"""Comparing a packed row with transformers' own forward on each of its sequences alone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from libs.data.forest import Branch, Forest
from libs.kernels import Kernels
from libs.kernels.delta_rule import Chunks
from libs.models.images.placing import Placed
from libs.models.layers import Row, run_body
from libs.models.paths.delta_net import delta_net
from libs.models.paths.mixers import Sequences
from libs.models.paths.schedule import root_to_leaf
from libs.models.probe.twin import VOCABULARY
from libs.models.structure import body_name, body_of

TOKENS = 12

Recorded = dict[str, list[list[Tensor | None]]]
"""For each module, each sequence, and each time that the module is called: [tokens of the sequence, ...]"""


def agree(actual: Any, expected: Any, tolerance: float = 1e-4) -> bool:
    if isinstance(expected, tuple):  # Attention also returns its weights.
        return isinstance(actual, tuple) and len(actual) == len(expected) and agree(actual[0], expected[0])
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm())


def forest_of(sequences: Iterable[Tensor]) -> Forest:
    return Forest.of([Branch(ids.numpy(), np.ones(len(ids), dtype=bool)) for ids in sequences])


@contextmanager
def watching(model: nn.Module, names: Iterable[str], hook: Callable[..., Any]) -> Iterator[None]:
    """Calls `hook(name, module, args, kwargs, output)` whenever one of the named modules returns."""
    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(hook, name), with_kwargs=True))
        yield


def modules_that_differ(twin: Any, patched: Any, names: list[str], kernels: Kernels) -> list[str]:
    """Which of the modules `names`, and of the whole decoder, give other outputs in `patched` on a packed row."""
    sequences = _forking_sequences()
    recorded = record_alone(twin, names, sequences, lambda index: twin(sequences[index][None], use_cache=False))
    return differing_when_packed(patched, recorded, forest_of(sequences), kernels)


def record_alone(
    twin: Any, names: list[str], sequences: list[Tensor], run: Callable[[int], object], shared: int = 0
) -> Recorded:
    """The outputs of the modules `names` and of the decoder, while `run(index)` puts each sequence through `twin`.

    The `shared` first tokens of each take the first sequence's outputs, from which their rounding would drift apart.
    """
    recorded: Recorded = {name: [[] for _ in sequences] for name in [*names, body_name(twin)]}

    def record(index: int, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        hidden = _hidden_states(output, len(sequences[index]))
        if shared and index and hidden is not None:
            hidden[:shared] = recorded[name][0][len(recorded[name][index])][:shared]  # type: ignore[index]
        recorded[name][index].append(None if hidden is None else hidden.clone())

    for index in range(len(sequences)):
        with watching(twin, recorded, partial(record, index)):
            run(index)
    return recorded


def differing_when_packed(
    patched: Any, recorded: Recorded, forest: Forest, kernels: Kernels, images: Placed | None = None
) -> list[str]:
    """The modules whose outputs in `patched`, on `forest`, are not the `recorded` ones.

    Each module's output is replaced with the right one after it has been compared. So a wrong module does not put the
    blame on later ones, and rounding errors do not grow from layer to layer.
    """
    differing, masks, body = [], forest.branch_mask(), body_name(patched)
    recorded = {name: list(map(list, calls)) for name, calls in recorded.items()}

    def correct(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        hidden = _hidden_states(output, len(forest))
        expected = [each for calls in recorded[name] if (each := calls.pop(0)) is not None]
        if hidden is None or len(expected) < len(masks):
            differing.extend([name] * (name == body))
            return
        if not all(agree(hidden[mask], each, 2e-4) for mask, each in zip(masks, expected, strict=True)):
            differing.append(name)
        for mask, each in zip(masks, expected, strict=True):
            hidden[mask] = each

    decoder = body_of(patched)
    with watching(patched, recorded, correct):
        run_body(decoder, forest.input_ids, Row(decoder, forest, kernels, images=images), torch.float32)
    return list(dict.fromkeys(differing))


def mixers_continue(patched: Any, kernels: Kernels) -> bool:
    """Whether each mixer gives the same output and gradient when sequences continue from their prefix's state."""
    forest = forest_of(_forking_sequences())
    return _mixers_agree(patched, kernels, forest, Sequences(forest.segments, kernels.device, True, call_cost=0).mix)


def mixers_are_delta_nets(patched: Any, kernels: Kernels) -> bool:
    """Whether `delta_net` gives each mixer's output and gradient."""
    forest = forest_of(_forking_sequences())
    chunks = Chunks(root_to_leaf(forest.segments), size=TOKENS // 3)
    return _mixers_agree(patched, kernels, forest, lambda mixer, _, x: delta_net(mixer, x, chunks, kernels))


def _mixers_agree(patched: Any, kernels: Kernels, forest: Forest, shortcut: Callable[..., Tensor]) -> bool:
    """Compares `shortcut`, which has the arguments of `Row.mix`, with each mixer's own code on whole sequences."""
    body, whole = body_of(patched), Sequences(forest.segments, kernels.device, call_cost=0)
    verdicts: dict[type, bool] = {}

    def results(mix: Callable[..., Tensor], mixer: nn.Module, run: Callable[..., Tensor], x: Tensor) -> list[Tensor]:
        with torch.enable_grad():
            output = mix(mixer, run, x := x.detach().requires_grad_())
            return [output.detach(), *torch.autograd.grad(output.square().sum(), x)]

    class Comparing(Row):
        def mix(self, mixer: Any, run: Callable[..., Tensor], x: Tensor) -> Tensor:
            if type(mixer) not in verdicts:
                pair = results(shortcut, mixer, run, x), results(whole.mix, mixer, run, x)
                verdicts[type(mixer)] = all(map(agree, *pair))
            return x

    try:
        run_body(body, forest.input_ids, Comparing(body, forest, kernels), torch.float32)
    except Exception:  # The shortcut is for another kind of mixer.
        return False
    return all(verdicts.values())


def _forking_sequences() -> list[Tensor]:
    trunk, other, tail = torch.randint(VOCABULARY, (3, TOKENS))
    return [trunk, other, torch.cat([trunk[:4], tail[4:]]), torch.cat([trunk[:7], tail[:3]])]


def _hidden_states(output: Any, tokens: int) -> Tensor | None:
    """A module's first output as [tokens, ...], or None if it does not have one entry for each token."""
    first = output if isinstance(output, Tensor) or output is None else output[0]
    return first[0] if isinstance(first, Tensor) and first.shape[:2] == (1, tokens) else None
