"""Writing a transformers folder: the base model's folder with new weights.

Servers read tensor names, config keys and the chat template straight from the files, and `save_pretrained` would
rewrite them all to suit the installed transformers. So the base's own files are copied, and edited only where
training changed something. The folder is checked before the export returns.
"""

import copy
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from libs.data.files.atomic import make_folder, remove
from libs.errors import UserError
from libs.models.classifier import classifier_skeleton, is_classifier
from libs.models.export.base_files import copy_base_files
from libs.models.export.card import run_settings, write_model_card
from libs.models.export.configs import edit_config, edit_generation_config
from libs.models.export.keys import check_keys
from libs.models.export.logits import Runnable, check_logits, transformers_runnable
from libs.models.export.modelfile import write_modelfile
from libs.models.export.tokenizer import write_tokenizer
from libs.models.pretrained import GENERATION_CONFIG, Pretrained
from libs.models.probe.skeleton import build_skeleton
from libs.models.stored.multimodal import auto_class_of
from libs.models.weight_files import NamedTensors, write_weights
from libs.parallel import Mesh, round_unbiased

logger = logging.getLogger(__name__)


def export_model(
    base: Pretrained,
    tensors: NamedTensors,
    folder: str | Path,
    mesh: Mesh | None = None,
    *,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    stop_token_id: int | Sequence[int] | None = None,
    config_changes: dict[str, Any] | None = None,
    generation_changes: dict[str, Any] | None = None,
    model: nn.Module | None = None,
    seq_len: int = 128,
    run_dir: str | Path | None = None,
    step: int | None = None,
) -> None:
    """Write `base` to `folder` with `tensors` in place of its own. Its other tensors are copied bit for bit.

    Every rank must call this, because reading `tensors` may gather them. `dtype` defaults to each tensor's type in
    the base, and `tensors` are rounded to it without bias. `config_changes` and `generation_changes` set keys of
    config.json and generation_config.json. `stop_token_id` is the token, or the tokens, that training taught the
    model to end a turn with. `run_dir` and `step` say where the weights are from, for the model card.

    Raises a UserError if transformers would not load exactly these tensors. If the recipe has its own model code,
    pass that `model`, which maps input_ids [1, tokens] to logits. The export is then also refused unless transformers
    gives the same logits on up to `seq_len` tokens. Parameters on the meta device are read from the export by name.
    """
    if mesh is not None and not mesh.is_main:
        for _ in tensors:
            pass
        return
    changes = config_changes or {}
    tied = changes.get("tie_word_embeddings", getattr(base.config, "tie_word_embeddings", False))
    classifier = is_classifier(changes.get("architectures", base.whole_config.architectures))
    with writing_export(folder) as target:
        left_out = base.stored_head() if classifier else []
        stored = (pair for pair in _with_unchanged(base, tensors, dtype, tied) if pair[0] not in left_out)
        size = write_weights(stored, target)
        if base.quantization:
            logger.info(
                "%s is quantized, but the export is not: it is an ordinary checkpoint with %.1f GB of weights.",
                *(base.name, size / 1e9),
            )
        copy_base_files(base, target, skip=[GENERATION_CONFIG] * classifier)
        edit_config(base, target, changes, dtype, tied)
        if not classifier:
            edit_generation_config(base, target, stop_token_id, changes, generation_changes or {})
        with checking_export():
            if tokenizer is not None:
                write_tokenizer(base, tokenizer, target)
            export = Pretrained(target, base.trust_remote_code)
            check_keys(export, base)
            if model is not None:
                on_meta = any(parameter.is_meta for parameter in model.parameters())
                read = export.find_parameter if on_meta else model.state_dict().get
                trained = Runnable(model, read, lambda input_ids: model(input_ids[None])[0])
                check_logits(trained, reference_of(export), seq_len)
        if export.has_tokenizer and not classifier:
            variables = run_settings(target, run_dir).get("chat_template_kwargs") or {}
            write_modelfile(export, export.tokenizer() if tokenizer is None else tokenizer, variables)
        write_model_card(target, base, run_dir, step)


def export_new_model(
    config: Any, tensors: NamedTensors, folder: str | Path, mesh: Mesh | None = None, **options: Any
) -> None:
    """`export_model` for a model that has no base. `config` is a transformers config, and `tensors` are all of them."""
    with tempfile.TemporaryDirectory() as scratch:
        copy.deepcopy(config).save_pretrained(scratch)
        export_model(Pretrained(scratch, weights=False), tensors, folder, mesh, **options)


def reference_of(export: Pretrained) -> Runnable:
    """The export as transformers computes it."""
    return transformers_runnable(skeleton_of(export), export.find_parameter)


def skeleton_of(folder: Pretrained, classifier: bool = False) -> Any:
    """The model that users load from `folder`, with all of its towers. Its parameters are on the meta device."""
    if classifier or is_classifier(folder.whole_config.architectures):
        return classifier_skeleton(folder.whole_config, folder.trust_remote_code)
    return build_skeleton(folder.whole_config, folder.trust_remote_code, auto_class=auto_class_of(folder.whole_config))


@contextmanager
def writing_export(folder: str | Path) -> Iterator[Path]:
    """Creates the folder. If the export fails, its files are removed, so that they cannot be mistaken for a model."""
    target = Path(folder).expanduser()
    make_folder(target)
    before = set(target.iterdir())
    try:
        yield target
    except BaseException:
        for path in set(target.iterdir()) - before:
            remove(path)
        raise


@contextmanager
def checking_export() -> Iterator[None]:
    """Turns the finding of a failed check into a message that says what it means for the user."""
    try:
        yield
    except UserError as finding:
        raise refusal(str(finding)) from finding


def refusal(finding: str) -> UserError:
    return UserError(
        f"The export was refused, because it would not load as the model that was trained: {finding} This usually "
        "means that the model's code was changed. The training is not lost: the run keeps its checkpoints, which "
        "that code can load. Only a model that one of transformers' classes computes can be exported."
    )


def _with_unchanged(
    base: Pretrained, tensors: NamedTensors, dtype: torch.dtype | None, tied: bool
) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of the export under its name on disk: first `tensors`, and then the rest of the base's."""
    written: dict[str, tuple[str, Tensor]] = {}
    usual = base.dtype
    precise = (dtype and skeleton_of(base)._keep_in_fp32_modules_strict) or ()

    def exported_type(stored: str, kind: torch.dtype) -> torch.dtype:
        """What transformers loads in float32 whatever the model's type, such as a router's bias, is not rounded."""
        return kind if kind == torch.float32 and any(part in stored for part in precise) else dtype or kind

    for name, tensor in base.to_stored(tensors):
        sample = tensor.detach().flatten()[:: max(1, tensor.numel() // 1024)].to("cpu", copy=True)
        for stored in base.stored_as(name, tied) or [base.names.whole(name)]:
            if stored in written:
                other, others_sample = written[stored]
                if not torch.equal(sample.float(), others_sample.float()):
                    raise refusal(f"the config ties {name} to {other}, but their values differ.")
                continue
            written[stored] = name, sample
            kind = base.dtype_of(stored) if stored in base.shapes else usual
            # This makes a copy, because safetensors refuses two names for one storage.
            yield stored, round_unbiased(name, tensor.detach().cpu(), exported_type(stored, kind)).contiguous()
    for name in base.shapes:
        if name not in written:
            tensor, kind = base.read(name), base.dtype_of(name)
            wanted = exported_type(name, kind)
            if kind == torch.float32 != wanted:  # It may hold an earlier run's updates. Tied tensors share one draw.
                tensor = round_unbiased(min([name, *base.stored_as(name, tied)]), tensor, wanted)
            yield name, tensor.to(wanted) if tensor.is_floating_point() else tensor
