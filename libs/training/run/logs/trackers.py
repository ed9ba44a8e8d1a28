"""Logging to TensorBoard and Weights & Biases. A failure in either never stops a training run.

A tracker gets the metrics, and W&B also gets the settings that `_public_settings` allows. Paths, prompts and other
text of the user's stay on this machine, unless --wandb_log_samples asks for the samples.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from libs.models.export.allowed import is_public_name, ready_to_send
from libs.parallel import local
from libs.training.engine import Engine
from libs.training.flags.parsing import kinds_of
from libs.training.flags.settings import TrainSettings
from libs.training.run.folder import stored_form
from libs.training.run.logs.samples import BestAndWorst
from libs.training.run.metrics import Row

logger = logging.getLogger(__name__)

_WANDB_START_SECONDS = 30
_HISTOGRAM_INTERVAL = 100
# These flags take a name or a path. A name, such as a model's on the Hub, is sent.
_NAMING_FLAGS = {
    *("base_model", "base_model_path", "model_name", "reference_model", "teacher_model", "tokenizer"),
    *("chat_template", "reward", "lora_targets", "fsdp", "device"),
}
# By default W&B records the command line, the host's name, the console, the code, the git remote and the packages.
# Its system metrics name the host too.
_NO_CAPTURE: dict[str, Any] = {
    **{"console": "off", "host": "", "docker": "", "save_code": False, "x_save_requirements": False},
    **dict.fromkeys(("x_disable_meta", "x_disable_stats", "disable_code", "disable_git", "disable_job_creation"), True),
}


class Trackers:
    """The trackers that the settings ask for. If a tracker fails, it is turned off with a warning."""

    def __init__(self, settings: TrainSettings, engine: Engine, run_dir: Path, run_id: str, last_step: int) -> None:
        self._settings, self._engine, self._run_dir = settings, engine, run_dir
        self._board: Any = None
        self._wandb: Any = None
        if settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # `purge_step` hides what a killed run logged after its last checkpoint.
            folder = settings.tensorboard_dir or run_dir / "tensorboard"
            self._board = SummaryWriter(str(folder), purge_step=last_step + 1)
        if settings.wandb_project:
            with self._surviving("_wandb"):
                self._wandb = _start_wandb(settings, run_dir, run_id)

    def log(self, row: Row) -> None:
        values = {"train_loss" if key == "loss" else key: value for key, value in row.items() if key != "step"}
        if self._board:
            with self._surviving("_board"):
                for key, value in values.items():
                    self._board.add_scalar(key, value, row["step"])
        if self._wandb:
            with self._surviving("_wandb"):
                if "loss" in row and (row["step"] == 1 or row["step"] % _HISTOGRAM_INTERVAL == 0):
                    values |= self._histograms()
                self._wandb.log(values | {"step": row["step"]})

    def log_answers(self, ends: BestAndWorst) -> None:
        if self._wandb and self._settings.wandb_log_samples:
            import wandb

            with self._surviving("_wandb"):
                table = wandb.Table(columns=list(ends._fields), data=[list(ends)])
                self._wandb.log({"completions": table, "step": ends.step})

    def log_model(self, files: list[Path]) -> None:
        if self._wandb and self._settings.wandb_log_model:
            import wandb

            with self._surviving("_wandb"), ready_to_send(self._run_dir, among=files) as folder:
                artifact = wandb.Artifact(f"model-{self._wandb.id}", type="model")
                artifact.add_dir(str(folder))
                self._wandb.log_artifact(artifact)

    def close(self, failed: bool) -> None:
        if self._board:
            with self._surviving("_board"):
                self._board.close()
        if self._wandb:
            with self._surviving("_wandb"):
                self._wandb.finish(exit_code=int(failed))

    def _histograms(self) -> dict[str, Any]:
        """Histograms of this rank's shards only, which are a fair sample of the whole tensors."""
        import wandb

        watch = self._settings.wandb_watch
        tensors: dict[str, Any] = {}
        if watch != "false":
            tensors |= {f"gradients/{name}": tensor for name, tensor in self._engine.local_gradients().items()}
        if watch == "all":
            parameters = self._engine.module.named_parameters()
            tensors |= {f"parameters/{name}": local(p) for name, p in parameters if p.requires_grad}
        return {
            name: wandb.Histogram(tensor.float().flatten().cpu().numpy())  # type: ignore[arg-type]
            for name, tensor in tensors.items()
            if tensor.numel() and tensor.isfinite().all()
        }

    @contextmanager
    def _surviving(self, attribute: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name = "W&B" if attribute == "_wandb" else "TensorBoard"
            logger.warning("%s failed, so training goes on without it; metrics.jsonl has every figure: %s", name, error)
            setattr(self, attribute, None)


def _start_wandb(settings: TrainSettings, run_dir: Path, run_id: str) -> Any:
    import wandb

    run = wandb.init(
        project=settings.wandb_project,
        name=settings.wandb_run_name or run_dir.resolve().name,
        id=run_id,
        resume="allow",
        dir=run_dir,
        config=_public_settings(settings),
        settings=wandb.Settings(init_timeout=_WANDB_START_SECONDS, **_NO_CAPTURE),
    )
    # A resumed run repeats the steps since its checkpoint, and W&B's own step counter cannot go back.
    run.define_metric("*", step_metric="step")
    return run


def _public_settings(settings: TrainSettings) -> dict[str, Any]:
    """Numbers, switches, choices from a fixed list, and public names. Any other text may be a path or a prompt."""
    fields, public = type(settings).model_fields, {}
    for flag, value in stored_form(settings).items():
        if isinstance(value, dict):
            public[flag] = {key: item for key, item in value.items() if _is_number(item)}
            continue
        choices = kinds_of(fields[flag])
        items = value if isinstance(value, list) else [value]
        if all(_is_number(one) or one in choices or (flag in _NAMING_FLAGS and is_public_name(one)) for one in items):
            public[flag] = value
    return public


def _is_number(value: Any) -> bool:
    return value is None or isinstance(value, int | float)
