"""Finding the parts of a transformers model, whose names differ from one family to the next."""

from typing import Any

from torch import nn


def name_of(module: nn.Module, model: nn.Module) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)


def body_of(model: Any) -> Any:
    """The decoder without its head: the innermost transformers model that holds the token embedding."""
    from transformers import PreTrainedModel

    embedding = model.get_input_embeddings()
    return [each for each in model.modules() if isinstance(each, PreTrainedModel) and embedding in each.modules()][-1]


def body_name(model: Any) -> str:
    return name_of(body_of(model), model)


def body_and_head(model: Any) -> tuple[str, str]:
    return body_name(model), name_of(model.get_output_embeddings(), model)


def layers_name(model: nn.Module) -> str | None:
    """The name of the list of blocks: of the outermost lists of modules, the one with the most weight tensors."""
    lists: dict[str, int] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not name.startswith(tuple(f"{outer}." for outer in lists)):
            lists[name] = len(list(module.parameters()))
    # A vision tower's blocks are not the language model's.
    body = f"{body_name(model)}."
    return max(lists, key=lambda name: (name.startswith(body), lists[name]), default=None)


def children_of(name: str, model: nn.Module) -> list[str]:
    """The whole names of the children of the module `name`."""
    return [f"{name}.{child}" for child, _ in model.get_submodule(name).named_children()]
