"""Exporting a fine-tuned `CausalLM`: as a whole model, as a LoRA adapter, or with its adapter merged in."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from libs.models.causal_lm import CausalLM
from libs.models.classifier import ONE_LABEL
from libs.models.download import ADAPTER_CONFIG
from libs.models.export.base_files import copy_base_files, editing_json
from libs.models.export.card import write_model_card
from libs.models.export.configs import edit_generation_config
from libs.models.export.keys import refuse_wrong_keys
from libs.models.export.logits import Read, Runnable, check_logits, transformers_runnable
from libs.models.export.model import checking_export, export_model, reference_of, skeleton_of, writing_export
from libs.models.export.tokenizer import write_tokenizer
from libs.models.lora import adapted_layers, adapted_weight, weight_change, write_adapter
from libs.models.nf4.layers import unquantized
from libs.models.nf4.model import rounded_to_nf4
from libs.models.pretrained import GENERATION_CONFIG, Pretrained
from libs.models.probe.comparing import forest_of
from libs.models.weight_files import NamedTensors
from libs.models.weights import read_grown
from libs.parallel import Mesh

logger = logging.getLogger(__name__)

_CHECKED_TOKENS = 64


def export_trained(
    model: CausalLM,
    base: Pretrained,
    weights: NamedTensors,
    folder: str | Path,
    mesh: Mesh | None = None,
    *,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    stop_token_id: int | Sequence[int] | None = None,
    new_tokens: range = range(0),
    merge: bool = False,
    run_dir: str | Path | None = None,
    step: int | None = None,
) -> None:
    """Write `weights`, the unsharded values of `model`'s trained parameters, as a model or as a LoRA adapter.

    Only the code of `model` is used, not its values, so it may be sharded or on the meta device. The export is
    refused unless that code and transformers' own give the same logits. With `merge`, a LoRA adapter is added into
    the base's weights, as they were in training: those of an NF4 model are rounded to NF4 first. The other
    arguments are those of `export_model`.
    """
    if mesh is not None and not mesh.is_main:
        for _ in weights:
            pass
        return
    layers = adapted_layers(model)
    adapter = {name: tensor.detach().cpu().float() for name, tensor in weights} if layers else {}
    with writing_export(folder) as target, unquantized(model) as packed:
        if layers and not merge:
            for name, table in _tables(model, base, new_tokens) if new_tokens else ():  # The base lacks these rows.
                adapter.setdefault(f"{name}{'.base_layer' * (name in layers)}.weight", table)
            stored = {base.names.whole(name): tensor for name, tensor in adapter.items()}
            write_adapter(model, base.location, stored, target, bool(packed))
            if base.is_multimodal:
                _aim_at_whole_model(base, target, model.tower is not None)
            copy_base_files(base, target, skip=["config.json", *[GENERATION_CONFIG] * model.classifier])
            if not model.classifier:
                edit_generation_config(base, target, stop_token_id, {}, {})
            with checking_export():
                if tokenizer is not None:
                    write_tokenizer(base, tokenizer, target)
                _check_adapter(model, base, stored, target)
            if model.classifier:
                _name_padding_token(tokenizer, target)
            write_model_card(target, base, run_dir, step)
            if whole := [name for name in stored if ".lora_" not in name and not model.classifier]:
                logger.warning(
                    "vLLM rejects this adapter, because it holds whole weights, such as %s. To serve the model there, "
                    "write it with `ladle export --merge`.",
                    whole[0],
                )
            return

        changes: dict[str, Any] = {"vocab_size": model.config.vocab_size} if new_tokens else {}
        if layers:
            if layers.keys() & model.table_names:
                changes["tie_word_embeddings"] = False  # The embedding and the head each have their own adapter.
            weights = _merged(model, base, adapter, _tables(model, base, new_tokens) if changes else (), packed, dtype)
            into = f"the weights of {base.name}"
            if packed:
                into = f"the dequantized NF4 weights of {base.name} ({len(packed)} tensors), which it was trained on, "
                into += "and not into the weights from before quantization"
            logger.info("Merging the adapter into %s.", into)
        if model.classifier:
            changes |= {"architectures": [type(skeleton_of(base, True)).__name__], **ONE_LABEL}
            changes["pad_token_id"] = tokenizer.pad_token_id
        options = {"tokenizer": tokenizer, "dtype": dtype, "stop_token_id": stop_token_id, "config_changes": changes}
        export_model(base, weights, target, run_dir=run_dir, step=step, **options)
        if model.classifier:
            _name_padding_token(tokenizer, target)
        export = Pretrained(target, base.trust_remote_code)

        def read(name: str) -> Tensor | None:
            if ".lora_" in name:  # The adapter is already in the stored weights, so it must add nothing.
                return torch.zeros_like(adapter[name])
            return export.find_parameter(name.replace(".base_layer", ""))

        with checking_export():
            _compare(model, read, reference_of(export))


def _name_padding_token(tokenizer: Any, folder: Path) -> None:
    """A classifier finds each sequence's end by the padding token, so there it is a part of what was trained."""
    with editing_json(folder / "tokenizer_config.json") as config:
        config["pad_token"] = config.get("pad_token") or tokenizer.pad_token


def _aim_at_whole_model(base: Pretrained, folder: Path, with_tower: bool) -> None:
    """Make the adapter's config fit the whole multimodal model, whose other towers also have a q_proj, say."""
    with editing_json(folder / ADAPTER_CONFIG) as config:
        for key in ("target_modules", "target_parameters"):
            config[key] = config.get(key) and [base.names.whole(target) for target in config[key]]
        config["exclude_modules"] = None if with_tower else base.names.other_towers()  # Then the names are whole.


def _check_adapter(model: CausalLM, base: Pretrained, adapter: dict[str, Tensor], folder: Path) -> None:
    """Compare with what peft builds from the written config and from the base's config.json."""
    from peft import LoraConfig, inject_adapter_in_model

    # `base.config` may have been changed in memory, which whoever loads the adapter would not know.
    on_disk = Pretrained(base.folder, base.trust_remote_code, weights=False, ignore_adapter=True)
    on_disk.config.vocab_size = model.config.vocab_size
    reference = skeleton_of(on_disk, model.classifier)
    (config := LoraConfig.from_pretrained(folder)).modules_to_save = None  # peft would keep two copies of the head.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # peft warns about adapters on tied weights.
        inject_adapter_in_model(config, reference, low_cpu_mem_usage=True)

    shapes = {name: tensor.shape for name, tensor in reference.state_dict().items()}
    found = {name: tensor.shape for name, tensor in adapter.items()}
    refuse_wrong_keys(
        f"{type(reference).__name__} with this LoRA config",
        missing=[name for name in shapes if ".lora_" in name and name not in found],
        unexpected=found.keys() - shapes.keys(),
        mismatched={name: (shape, shapes[name]) for name, shape in found.items() if shapes.get(name, shape) != shape},
    )

    def read(name: str) -> Tensor | None:
        name = base.names.whole(name)
        return adapter[name] if name in adapter else base.find_parameter(name.replace(".base_layer", ""))

    _compare(model, read, transformers_runnable(reference, read))


def _compare_scores(model: CausalLM, read: Read, reference: Runnable) -> None:
    """The model scores four starts of a sequence in one tree, and transformers scores them in a padded batch."""
    theirs: Any = reference.model
    config = theirs.config.get_text_config()
    pad = config.pad_token_id = config.pad_token_id or 0  # An adapter's base may have none.

    def starts(input_ids: Tensor) -> list[Tensor]:
        return [input_ids.where(input_ids != pad, int(not pad))[: max(1, len(input_ids) * n // 4)] for n in range(1, 5)]

    def ours(input_ids: Tensor) -> Tensor:
        return model(forest_of(starts(input_ids)), "scores")

    def padded(input_ids: Tensor) -> Tensor:
        batch = torch.nn.utils.rnn.pad_sequence(starts(input_ids), True, pad)
        return theirs(batch, attention_mask=(batch != pad).long(), use_cache=False).logits[:, 0]

    check_logits(
        Runnable(model, read, ours), replace(reference, logits=padded), min(model.seq_len, _CHECKED_TOKENS // 2)
    )


def _compare(model: CausalLM, read: Read, reference: Runnable) -> None:
    if model.classifier:
        return _compare_scores(model, read, reference)
    ours = Runnable(model, read, lambda input_ids: model(forest_of([input_ids]), output="all_logits"))
    check_logits(ours, reference, min(model.seq_len, _CHECKED_TOKENS))


def _tables(model: CausalLM, base: Pretrained, new_tokens: range) -> Iterator[tuple[str, Tensor]]:
    """The embedding and the head as they were when training began, by module name."""
    for name in model.table_names:
        stored = base.stored_as(f"{name}.weight")[0]
        yield name, read_grown(base, stored, range(model.config.vocab_size), new_tokens)


def _merged(
    model: CausalLM,
    base: Pretrained,
    adapter: dict[str, Tensor],
    tables: NamedTensors,
    packed: list[str],
    dtype: torch.dtype | None,
) -> Iterator[tuple[str, Tensor]]:
    """Each weight that merging changes: the adapted ones, `tables`, the `packed` ones, and any others that trained."""
    trained = {name.replace(".base_layer", ""): tensor for name, tensor in adapter.items() if ".lora_" not in name}
    starts = {f"{name}.weight": table for name, table in tables} | trained
    rounded = {name.replace(".base_layer", ""): name for name in packed}
    for name, layer in adapted_layers(model).items():
        key = adapted_weight(name, layer)
        if key in rounded:
            weight = rounded_to_nf4(model, base, rounded.pop(key))
        else:
            weight = starts.pop(key) if key in starts else base.read_parameter(key).float()
        yield key, weight + weight_change(name, layer, adapter)
    yield from starts.items()
    for key, name in rounded.items():  # These did not train.
        yield key, rounded_to_nf4(model, base, name).to(dtype or base.dtype)
