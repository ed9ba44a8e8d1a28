"""Finds the weights that a run began with."""

from libs.training import Checkpoint, TrainSettings, open_checkpoint


def starting_checkpoint(settings: TrainSettings) -> Checkpoint | None:
    """The checkpoint that the run's training began from, or None if it began from the base model.

    A run that only makes an earlier run with the same loss longer (`--init_from` with `--init_mode full`) began where
    that earlier run began. So the two have the same reference model.
    """
    init_from, mode = settings.init_from, settings.init_mode
    while init_from:
        checkpoint = open_checkpoint(init_from)
        if mode == "weights" or checkpoint.settings.get("loss") != getattr(settings, "loss", None):
            return checkpoint
        init_from, mode = checkpoint.settings.get("init_from"), checkpoint.settings.get("init_mode", "full")
    return None
