"""Which tensors on disk make up each parameter of a transformers model.

transformers renames and rearranges tensors as it loads them. For example, most checkpoints store each expert's
matrices separately, and the model holds one stack per layer. This file applies transformers' own rules for that, to one
parameter at a time, and in both directions.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(eq=False)
class Conversion:
    """A rule that turns some tensors on disk into one parameter or, more rarely, into several."""

    model: Any
    converter: Any
    targets: list[str]
    """The names of the parameters."""
    sources: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The names on disk that match each of the converter's patterns, in the order of the experts."""

    def read(self, name: str, slices: tuple[slice, ...], read_stored: Callable[[str], Tensor]) -> Tensor:
        """`slices` of the parameter `name`. From a stack, only the experts in the first slice are read."""
        sources = self.sources
        if slices and self._stacks() and all(names[slices[0]] for names in sources.values()):
            sources = {pattern: names[slices[0]] for pattern, names in sources.items()}
            slices = (slice(None), *slices[1:])
        converter = copy.deepcopy(self.converter)
        for pattern, names in sources.items():
            for stored in names:
                converter.add_tensor(self.targets[0], stored, pattern, read_stored(stored))
        value = converter.convert(self.targets[0], model=self.model, config=self.model.config)[name]
        return (value[0] if isinstance(value, list) else value)[slices]

    def revert(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """The tensors that would load as `parameters`, under names that `Layout.stored_name` knows."""
        from transformers.core_model_loading import revert_weight_conversion

        self.model._weight_conversions = [self.converter]
        return revert_weight_conversion(self.model, parameters)

    def _stacks(self) -> bool:
        from transformers.core_model_loading import Concatenate, MergeModulelist

        first, *rest = self.converter.operations
        keeps_experts_apart = all(isinstance(operation, Concatenate) and operation.dim > 0 for operation in rest)
        return isinstance(first, MergeModulelist) and first.dim == 0 and keeps_experts_apart


class Layout:
    """Where `model`, a transformers model on the meta device, finds its tensors among `stored_names`.

    Without a model, every tensor has the name that it has on disk.
    """

    def __init__(self, model: Any, stored_names: Iterable[str]) -> None:
        self.conversions: dict[str, Conversion] = {}
        """By the name of each parameter that is not stored as it is."""
        self.tables: tuple[str, ...] = ()
        """The names of the embedding's and the head's weights."""
        self._stored = {name: name for name in stored_names}
        self._shared: Mapping[str, list[str]] = {}
        self._renamings: list[Any] = []
        if model is not None:
            self._find_shared(model)
            self._apply_rules(model)

    def renamed(self, stored: str) -> str:
        """The name in the model for a name that an older version of transformers, or the model's authors, used."""
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(stored, self._renamings, [])[0]

    def stored_name(self, name: str) -> str | None:
        # A model that was saved without its head, such as GPT-2, lacks the first part of each name.
        return self._stored.get(name) or self._stored.get(name.partition(".")[2])

    def stored_as(self, name: str, tied: bool) -> list[str]:
        """The names on disk of the parameter `name`, and of those that share its value. `tied` is about the head."""
        names = self._shared.get(name, [name])
        if name in self.tables:
            names = list(self.tables) if tied else [name]
        return list(dict.fromkeys(filter(None, map(self.stored_name, names))))

    def _find_shared(self, model: Any) -> None:
        names = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        self._shared = {name: group for group in names.values() for name in group if len(group) > 1}
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        self.tables = tuple(f"{name}.weight" for name, module in model.named_modules() if module in tables)

    def _apply_rules(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        rules, expected = get_model_conversion_mapping(model), model.state_dict()
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for stored in sorted(self._stored, key=dot_natural_key):
            name, pattern = rename_source_key(stored, self._renamings, converters, model.base_model_prefix, expected)
            if name not in expected:
                continue
            self._stored[name if pattern is None else self.renamed(stored)] = stored
            if pattern is not None:
                if name not in self.conversions:
                    patterns = by_pattern[pattern].target_patterns
                    targets = [name.replace(patterns[0], target) for target in patterns]
                    self.conversions |= dict.fromkeys(targets, Conversion(model, by_pattern[pattern], targets))
                self.conversions[name].sources[pattern].append(stored)
