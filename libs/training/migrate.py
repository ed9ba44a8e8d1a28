"""Upgrading what earlier releases stored. The readers apply these functions, so other code knows only today's format.

Nothing on the disk is rewritten. Each function takes values as they were read, and returns today's form of them.
"""

from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from libs.data import Batching, ChatOptions, Examples, GroupBatches, TokenBatches, TokenData
from libs.data.order import Position
from libs.errors import UserError

FORMER_DEFAULTS: dict[str, tuple[Any, str]] = {
    "muon_experts": (False, "optimizer"),
    "scale_learning_rate": (False, "lightgpt_epoch_steps"),
    "data_version": (1, "val_set_size"),
    "reader_version": (1, "val_set_size"),
}
"""Flags that are newer than some runs, and whose default is not what those runs did. Each has the value that gives the
old behaviour, and an older flag that every recipe with the new flag has. A run that continues, or that starts from
another with --init_from, keeps the earlier run's value of these flags."""

NOT_PASSED_ON = {"reader_version"}
"""Those of them whose old behaviour was wrong, so that --init_from does not pass them on to a new run."""

RELEASED_MODELS = {
    *("685de2adacedf5e277e3d2c50b61dcae", "e0b95d845313231f1034de0ea587bf7f", "f98335540d2b4c485ac62391842eaa2d"),
}
"""The checksums of the pretraining recipes' model.py and experts.py in earlier releases. Today's compute the same."""

UNCHECKED_MANIFESTS = (1,)
"""The versions of checkpoint.json that have no checksums."""

_NONZERO = 2  # `Gradient.NONZERO`: a run that did not record its gradients is taken to have had some.
_KIND_BY_FLAG = {  # The first match counts: dpo and grpo have sft's flags too, and picotron has --architecture.
    **{"num_generations": "grpo", "sft_weight": "dpo", "lora_targets": "sft", "expert_config": "esft"},
    **{"pp_engine": "picotron", "architecture": "gpt"},
}
_FILES_OF_A_RUN = (
    *("model.pt", "*.safetensors", "*config.json", "result.json", "gpt.json", "tokenizer", "tokenizer.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "sample.txt", "checkpoints", "finished"),
    *("expert_*", "adapter_origin.json", "*.index.json", "profile", "tensorboard", "wandb"),
)


def settings(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's settings, from its run.yaml or from one of its checkpoints."""
    newer = {name: value for name, (value, sibling) in FORMER_DEFAULTS.items() if sibling in stored}
    return stored | {name: value for name, value in newer.items() if name not in stored}


def stamp(stored: dict[str, Any], run_settings: dict[str, Any]) -> dict[str, Any]:
    """The `ladle` section of run.yaml."""
    start = {"position": {"short_steps": True}}
    return {"start": start} | stored | {"kind": stored.get("kind") or _kind(run_settings)}


def manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """The fields of checkpoint.json."""
    flags = stored["settings"]
    # Version 1 did not record the data that it evaluated on, so the flags that choose that data stand in.
    by_flags = dict.fromkeys(
        ("validation_set", "validation_flags"), repr([flags.get("dev_path"), flags.get("eval_iters")])
    )
    unrecorded = by_flags | {"evaluations_since_best": 0, "evaluation_owed": False, "gradient": _NONZERO}
    run_state = unrecorded | stored.get("run_state", {})
    run_state["kind"] = run_state.get("kind") or _kind(flags)
    return {"checksums": {}} | stored | {"settings": settings(flags), "run_state": run_state}


def earlier_batches(flags: dict[str, Any], fingerprint: str | None, now: TokenBatches | GroupBatches) -> Any:
    """The batches of a run whose checkpoints have no cursors. Their order gives the cursors at any step.

    They are `now`'s data if that has the run's `fingerprint`, or else what its `flags` name, if that is still there.
    If neither has, the fingerprint of the result differs.
    """
    batching = Batching(flags["global_batch_size"], 1, flags["seq_len"], flags["seed"], flags["shuffle"])
    batches: TokenBatches | GroupBatches
    if isinstance(now, GroupBatches):
        batches = GroupBatches(now.examples, batching)
        if batches.fingerprint != fingerprint and isinstance(now.examples, Examples) and now.examples.read_with:
            # Reading sets the template on the tokenizer, which the new run goes on using.
            names = flags.keys() & {each.name for each in fields(ChatOptions)} - {"chat_template"}
            with suppress(UserError):
                found = now.examples.read_with({name: flags[name] for name in names})
                batches = GroupBatches(found, batching) if found.fingerprint == fingerprint else batches
    else:
        random_windows = flags.get("random_windows", False)
        batches = TokenBatches(now.mix, batching, now.tokenizer, random_windows=random_windows)
        if batches.fingerprint != fingerprint:
            names = flags.keys() & {"dev_path", "val_fraction", "text_column", "skip_bad_records"}
            options = {name: flags[name] for name in names}
            options["vocab_size"] = now.mix[0].stream.vocab_size
            with suppress(UserError):
                data = TokenData(flags.get("train_path"), tokenizer=now.tokenizer, **options)
                batches = data.batches(batching, random_windows=random_windows)[0]
    batches.order.seek(Position(short_steps=True))
    return batches


def file_replaced_defaults(run_stamp: dict[str, Any]) -> bool:
    """Whether the run began when a --config file took the place of the recipe's defaults. It must continue that way."""
    return not run_stamp.get("recipe_defaults")


def as_flags_were(values: dict[str, Any], stored: dict[str, Any], not_stored: frozenset[str]) -> dict[str, Any]:
    """Today's settings as the release that wrote `stored` listed them: without newer flags, and in its order."""
    in_old_order = (name for name in stored if name in values)
    names = [next(in_old_order) if name in stored else name for name in values if name in stored or name in not_stored]
    return {name: values[name] for name in names}


def has_checksums(finished: Path) -> bool:
    """The first release left the file `finished` empty."""
    return finished.stat().st_size > 0


def files_written(run_dir: Path) -> list[str]:
    """The names that a run of the first release, which kept no list of them, may have written in its folder."""
    return [file.name for pattern in _FILES_OF_A_RUN for file in run_dir.glob(pattern)]


def _kind(run_settings: dict[str, Any]) -> str | None:
    """Runs did not record their kind, and copies of the recipes of that time still do not. Their flags tell it."""
    return next((kind for flag, kind in _KIND_BY_FLAG.items() if flag in run_settings), None)
