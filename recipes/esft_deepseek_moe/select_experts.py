"""Score a model's experts on a task, or read stored scores, and print the expert config as one line of JSON.

With --output_path, the config is also written to that file, with the scores and their heat map beside it.
"""

import json
import logging
from pathlib import Path
from typing import Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from config import SelectionFlags, Settings
from libs.data import ChatData, Examples
from libs.errors import UserError
from libs.finetuning import ModelSource
from libs.models import AdapterOrigin, ExpertConfig, ExpertScores, MoeLM, Pretrained, draw_heat_map, score_experts
from libs.parallel import Mesh
from libs.training import ChatFlags, ComputeFlags, Run, main, open_checkpoint_of
from task import scoring_sample
from toy import open_base

logger = logging.getLogger(__name__)


class SelectFlags(SelectionFlags, ChatFlags, ComputeFlags):
    scores: str | None = None
    """Select from the scores in this JSON file, instead of computing them with a model and data."""
    base_model_path: str | None = None
    """The mixture-of-experts model: a folder, or a name on the Hugging Face Hub. The default is train.py's toy."""
    train_dataset: str | None = None
    """The task's data: files, folders or globs. The default is train.py's built-in task."""
    output_path: str | None = None
    """Write the config to this file, NAME.json. The heat map goes to NAME.png, and new scores to NAME_scores.json."""
    seed: NonNegativeInt = 0
    """The random seed for the sample of examples that is scored, and for --selection random."""
    seq_len: PositiveInt = 2048
    """Examples with more tokens than this are dropped or cut, as --overlong says."""
    micro_batch_size: PositiveInt = 1
    """The size of one forward pass, in rows of --seq_len tokens."""
    ep_size: PositiveInt = 1
    """Expert parallelism: spread the experts over this many ranks."""

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        output = Path(self.output_path or "").expanduser()
        if self.output_path and (output.is_dir() or output.suffix == ".png"):
            raise ValueError(f"--output_path {output} should name the config's file, such as expert_cfg.json")
        if self.output_path and self.scores and output.resolve() == Path(self.scores).expanduser().resolve():
            raise ValueError("--output_path would overwrite --scores. Name another file")
        return self

    def unused(self) -> dict[str, str]:
        selecting = {*SelectionFlags.model_fields, "scores", "output_path"} - {"score_tokens"}
        selecting |= {"seed"} if self.selection == "random" else set()
        scoring = type(self).model_fields.keys() - selecting if self.scores else ()
        return super().unused() | dict.fromkeys(scoring, "--scores gives the scores")


def select_experts(flags: SelectFlags) -> None:
    path = Path(flags.output_path).expanduser() if flags.output_path else None
    if path:
        refuse_to_overwrite(path, writes_scores=not flags.scores)
    mesh = Mesh.from_env("cpu" if flags.scores else flags.device, ep=flags.ep_size)
    scores: ExpertScores | None
    if flags.scores:
        scores = ExpertScores.read(flags.scores)
        counts = {layer: 1 + max(row) for layer, row in scores.table(flags.score_function).items()}
    else:
        source = open_base(flags.base_model_path, mesh)
        model = source.build_experts(flags.kernels_on(mesh.device), flags.dtype_on(mesh.device), flags.seq_len, mesh.ep)
        data = ChatData(flags.chat_options(flags.train_dataset), source.tokenizer)
        data.require_vocabulary(model.config.vocab_size)
        scores, counts = score(model, source, data.train, flags, mesh), model.expert_counts
    config = choose(scores, counts, flags, flags.seed)
    if mesh.is_main:
        if path:
            config.write(path)
            if scores and not flags.scores:
                scores.write(path.with_name(f"{path.stem}_scores.json"))
            if scores:
                draw_heat_map(scores, flags.score_function, config, path.with_suffix(".png"))
                logger.info("The heat map is %s", path.with_suffix(".png"))
        print(json.dumps(config.as_json()))


def refuse_to_overwrite(path: Path, writes_scores: bool) -> None:
    """Running the script again may replace its own earlier output, but no other file."""
    scores, picture = path.with_name(f"{path.stem}_scores.json"), path.with_suffix(".png")
    others = [picture] if picture.exists() and not path.exists() else []
    for file, kind in ((path, ExpertConfig), (scores, ExpertScores)):
        if file.exists() and (file == path or writes_scores):
            try:
                kind.read(file)
            except UserError:
                others.append(file)
    if others:
        raise UserError(f"--output_path {path} would overwrite {others[0]}, which this script did not write.")


def given_selection(settings: Settings, *others: str) -> set[str]:
    """The flags that the user gave to choose the experts."""
    return {*SelectionFlags.model_fields, *others} & settings.model_fields_set


def earlier_run(run: Run[Settings], base: Pretrained) -> Path | None:
    """The folder of the run that `run` resumes or starts from. Refuses a different base model or selection flags."""
    settings, folder = run.settings, run.folder
    if run.fresh:
        if not settings.init_from:
            return None
        checkpoint = open_checkpoint_of(settings.init_from, "esft")
        folder = checkpoint.run_dir
        for name in given_selection(settings):
            if getattr(settings, name) != checkpoint.settings.get(name):
                raise UserError(f"--{name} would have no effect: --init_from keeps the experts that its run selected.")
    if origin := AdapterOrigin.read(folder):
        origin.check(base, folder)
    return folder


def score(
    model: MoeLM, source: ModelSource, examples: Examples, flags: SelectFlags | Settings, mesh: Mesh
) -> ExpertScores | None:
    """Load the model and score its experts. Returns None if the selection needs no scores."""
    if flags.train_shared_experts and not model.has_shared_experts:
        raise UserError(f"--train_shared_experts would have no effect: {source.base.name} has no shared experts.")
    if flags.selection == "all":
        return None
    source.load_experts(model)
    sample = scoring_sample(examples, flags.score_tokens, flags.micro_batch_size, flags.seed, mesh)
    logger.info("Scoring the experts on %s examples, %s tokens.", f"{sample.examples:,}", f"{sample.input_tokens:,}")
    return score_experts(model, sample, mesh)


def choose(scores: ExpertScores | None, counts: dict[int, int], flags: SelectionFlags, seed: int) -> ExpertConfig:
    """The expert config that the flags ask for. `counts` has the number of experts in each layer."""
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
