"""Score a model's experts on a task, or read stored scores, and print the expert config as one line of JSON.

The scores and a layer-by-expert heat map go beside --output_path.
"""

import json
import logging
from pathlib import Path
from typing import Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from config import SelectionFlags, Settings
from libs.data import ChatData, Examples
from libs.errors import UserError
from libs.kernels import Kernels
from libs.models import ExpertConfig, ExpertScores, MoeLM, Pretrained, draw_heat_map, score_experts
from libs.parallel import Mesh
from libs.training import ChatFlags, ComputeType, KernelChoice, choose_dtype, main
from model import open_base
from task import scoring_sample

logger = logging.getLogger(__name__)


class SelectFlags(SelectionFlags, ChatFlags):
    scores: str | None = None
    """Stored scores to select from, in place of a model and data."""
    base_model_path: str | None = None
    """A mixture of experts: a folder, or a name on the Hugging Face Hub. By default train.py's toy."""
    train_dataset: str | None = None
    """The task: files, folders or globs. By default the built-in one."""
    output_path: str | None = None
    """The config's file, NAME.json. The heat map is NAME.png, and new scores are NAME_scores.json."""
    seed: NonNegativeInt = 0
    """Decides which examples are scored, and the random baseline."""
    seq_len: PositiveInt = 2048
    """The longest example."""
    micro_batch_size: PositiveInt = 1
    """Rows of --seq_len tokens in a forward pass."""
    ep_size: PositiveInt = 1
    """How many ranks share one copy of the experts."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    dtype: ComputeType = "auto"
    """The compute type."""
    kernels: KernelChoice = "auto"
    """Triton kernels or PyTorch."""

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        output = Path(self.output_path or "")
        if self.output_path and (output.is_dir() or output.suffix == ".png"):
            raise ValueError(f"--output_path {output} should name the config's file, such as expert_cfg.json")
        if self.output_path and self.scores and output.resolve() == Path(self.scores).resolve():
            raise ValueError("--output_path would overwrite --scores. Name another file")
        return self

    def unused(self) -> dict[str, str]:
        selecting = {*SelectionFlags.model_fields, "scores", "output_path"} - {"score_tokens"}
        selecting |= {"seed"} if self.selection == "random" else set()
        scoring = type(self).model_fields.keys() - selecting if self.scores else ()
        return super().unused() | dict.fromkeys(scoring, "--scores gives the scores")


def select_experts(flags: SelectFlags) -> None:
    mesh = Mesh.from_env("cpu" if flags.scores else flags.device, ep=flags.ep_size)
    scores: ExpertScores | None
    if flags.scores:
        scores = ExpertScores.read(flags.scores)
        counts = {layer: 1 + max(row) for layer, row in scores.table(flags.score_function).items()}
    else:
        base = open_base(flags.base_model_path, mesh)
        dtype = choose_dtype(flags.dtype, mesh.device)
        model = MoeLM(base.config, Kernels(flags.kernels, mesh.device), ep=mesh.ep, dtype=dtype, seq_len=flags.seq_len)
        examples = ChatData(flags.chat_options(flags.train_dataset), base.tokenizer()).train
        scores, counts = score(model, base, examples, flags, mesh), model.expert_counts
    config = choose(scores, counts, flags, flags.seed)
    if mesh.is_main:
        if flags.output_path:
            path = Path(flags.output_path).expanduser()
            config.write(path)
            if scores and not flags.scores:
                scores.write(path.with_name(f"{path.stem}_scores.json"))
            if scores:
                draw_heat_map(scores, flags.score_function, config, path.with_suffix(".png"))
                logger.info("The heat map is %s", path.with_suffix(".png"))
        print(json.dumps(config.as_json()))


def score(
    model: MoeLM, base: Pretrained, examples: Examples, flags: SelectFlags | Settings, mesh: Mesh
) -> ExpertScores | None:
    """Loads the model and scores its experts, unless the selection needs no scores."""
    if flags.train_shared_experts and not model.has_shared_experts:
        raise UserError(f"--train_shared_experts would have no effect: {base.name} has no shared experts.")
    if flags.selection == "all":
        return None
    model.load(base, mesh.device)
    sample = scoring_sample(examples, flags.score_tokens, flags.micro_batch_size, flags.seed, mesh)
    logger.info("Scoring the experts on %s examples, %s tokens.", f"{sample.examples:,}", f"{sample.input_tokens:,}")
    return score_experts(model, sample, mesh)


def choose(scores: ExpertScores | None, counts: dict[int, int], flags: SelectionFlags, seed: int) -> ExpertConfig:
    """`counts` has the number of experts in each layer."""
    if scores is None or flags.selection == "all":
        config = ExpertConfig(experts={layer: list(range(count)) for layer, count in counts.items()})
    else:
        config = scores.select(flags.score_function, flags.threshold)
    if flags.selection == "random":
        config = config.at_random(counts, seed)
    extras = {"shared_experts": flags.train_shared_experts, "non_expert_modules": flags.train_non_expert_modules}
    return config.model_copy(update=extras)


if __name__ == "__main__":
    main(select_experts, SelectFlags)
