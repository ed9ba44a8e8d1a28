"""Writing a transformers folder from any layout, with the base model as the pattern.

Servers read tensor names and config keys straight from the files, and `save_pretrained` would rewrite both
to suit the installed transformers. So the base's own files are edited instead. Tensors arrive one at a time,
and at most one output file's worth is held in memory.
"""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from libs.models.causal_lm import CausalLM
from libs.models.lora import adapted_layers, weight_change, write_adapter
from libs.models.pretrained import INDEX_FILE, WEIGHTS_FILE, Pretrained
from libs.models.weights import read_grown
from libs.parallel import Mesh

_FILE_BYTES = 4 * 2**30

NamedTensors = Iterable[tuple[str, Tensor]]


def export_model(
    base: Pretrained,
    tensors: NamedTensors,
    folder: str | Path,
    mesh: Mesh | None = None,
    *,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    stop_token_id: int | None = None,
    config_changes: dict[str, Any] | None = None,
) -> None:
    """Write `base` with `tensors` in place of its own. All others are copied bit for bit.

    Every rank must call this, since reading `tensors` may gather them. `dtype` defaults to each tensor's type
    in the base.
    """
    if mesh is not None and not mesh.is_main:
        for _ in tensors:
            pass
        return
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = _read_json(base.folder / "config.json") | (config_changes or {})
    tied = (config_changes or {}).get("tie_word_embeddings", getattr(base.config, "tie_word_embeddings", False))
    if not tied and config.get("tie_word_embeddings"):  # The base's own head differs from its embedding.
        config["tie_word_embeddings"] = False
    _write_weights(_with_unchanged(base, tensors, dtype, tied), folder)
    if dtype is not None:
        keys = [key for key in ("torch_dtype", "dtype") if key in config] or ["dtype"]
        config |= dict.fromkeys(keys, str(dtype).removeprefix("torch."))
    _write_json(folder / "config.json", config)
    if "auto_map" in config:
        for code in base.folder.glob("*.py"):
            shutil.copyfile(code, folder / code.name)
    _write_tokenizer(base, folder, tokenizer, stop_token_id)


def export_trained(
    model: CausalLM,
    base: Pretrained,
    weights: NamedTensors,
    folder: str | Path,
    mesh: Mesh | None = None,
    *,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    stop_token_id: int | None = None,
    new_tokens: range = range(0),
    merge: bool = False,
) -> None:
    """Write `weights`, the whole values of `model`'s trained parameters, as a model or as a LoRA adapter.

    `model` gives only names and shapes, so it may be sharded or on the meta device. With `merge`, an adapter
    is folded into the base.
    """
    changes: dict[str, Any] = {"vocab_size": model.config.vocab_size} if new_tokens else {}
    if layers := adapted_layers(model):
        adapter = {name: tensor.cpu().float() for name, tensor in weights}
        if mesh is not None and not mesh.is_main:
            return
        tables = _tables(model, base, new_tokens)
        if not merge:
            folder = Path(folder)
            folder.mkdir(parents=True, exist_ok=True)
            for name, table in tables if new_tokens else ():  # The base has no rows for the new tokens.
                adapter[f"{name}{'.base_layer' * (name in layers)}.weight"] = table
            base_name = str(base.folder.resolve()) if Path(base.name).expanduser().exists() else base.name
            write_adapter(model, base_name, adapter, folder)
            _write_tokenizer(base, folder, tokenizer, stop_token_id)
            return
        if {model.embedding_name, model.head_name} & layers.keys():
            changes["tie_word_embeddings"] = False  # Their adapters differ.
        weights = _merged(base, layers, adapter, tables if changes else ())
    options = {"tokenizer": tokenizer, "dtype": dtype, "stop_token_id": stop_token_id}
    export_model(base, weights, folder, mesh, config_changes=changes, **options)


def _tables(model: CausalLM, base: Pretrained, new_tokens: range) -> Iterator[tuple[str, Tensor]]:
    """The embedding and the head as training began with them, by module name."""
    for name in (model.embedding_name, model.head_name):
        stored = base.stored_as(f"{name}.weight")[0]
        yield name, read_grown(base, stored, range(model.config.vocab_size), new_tokens)


def _merged(
    base: Pretrained, layers: dict[str, Any], adapter: dict[str, Tensor], tables: NamedTensors
) -> Iterator[tuple[str, Tensor]]:
    layers = dict(layers)
    for name, table in tables:
        yield (
            f"{name}.weight",
            table + weight_change(name, layers.pop(name), adapter) if name in layers else table,
        )
    for name, layer in layers.items():
        weight = base.read(base.stored_as(f"{name}.weight")[0])
        yield f"{name}.weight", weight.float() + weight_change(name, layer, adapter)


def _with_unchanged(
    base: Pretrained, tensors: NamedTensors, dtype: torch.dtype | None, tied: bool
) -> Iterator[tuple[str, Tensor]]:
    written, usual = set(), base.dtype
    for name, tensor in tensors:
        for stored in base.stored_as(name, tied) or [name]:
            if stored not in written:
                written.add(stored)
                stored_dtype = base.dtype_of(stored) if stored in base.shapes else usual
                # A copy, since safetensors refuses two names for one storage.
                yield stored, tensor.detach().to("cpu", dtype or stored_dtype, copy=True).contiguous()
    for name in base.shapes:
        if name not in written:
            tensor = base.read(name)
            yield name, tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


def _write_weights(tensors: NamedTensors, folder: Path) -> None:
    parts: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = held = 0

    def flush() -> None:
        save_file(pending, folder / f"part-{len(parts)}", metadata={"format": "pt"})
        parts.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and held + tensor.nbytes > _FILE_BYTES:
            flush()
            held = 0
        pending[name] = tensor
        held += tensor.nbytes
        total += tensor.nbytes
    flush()

    # A file's name holds the number of files, which is known only now.
    weight_map: dict[str, str] = {}
    for index, names in enumerate(parts):
        file = f"model-{index + 1:05}-of-{len(parts):05}.safetensors" if len(parts) > 1 else WEIGHTS_FILE
        (folder / f"part-{index}").replace(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if len(parts) > 1:
        _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_tokenizer(base: Pretrained, folder: Path, tokenizer: Any, stop_token_id: int | None) -> None:
    """The tokenizer with its template, and the generation config that says where to stop."""
    if tokenizer is not None or base.has_tokenizer:
        (base.tokenizer() if tokenizer is None else tokenizer).save_pretrained(folder)
    if (base.folder / "generation_config.json").exists():
        generation = _read_json(base.folder / "generation_config.json")
    else:
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        generation = {key: value for key in keys if (value := getattr(base.config, key, None)) is not None}
    stops = generation.get("eos_token_id")
    stops = [] if stops is None else [stops] if isinstance(stops, int) else stops
    if stop_token_id is not None and stop_token_id not in stops:
        generation["eos_token_id"] = [stop_token_id, *stops]
        generation.pop("_from_model_config", None)  # It lets transformers prefer config.json's stop token.
    _write_json(folder / "generation_config.json", generation)


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
