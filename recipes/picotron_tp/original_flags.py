"""The command line of the Picotron tutorial's script, translated into the settings in config.py."""

import logging
import os
from typing import Any

from pydantic import PositiveInt

from libs.training import OriginalFlags

logger = logging.getLogger(__name__)


class TutorialFlags(OriginalFlags):
    """The tutorial's flags that need translating. Its other flags have the same name and meaning in Ladle."""

    run_name: str | None = None
    """Name the Weights & Biases run RUN_NAME_DP(a)-PP(b)-TP(c)-Rank(r), as the tutorial does."""
    use_wandb: bool = False
    """Log to the Weights & Biases project picotron_tutorial, or to --wandb_project if that is given."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""
    omp_num_threads: PositiveInt | None = None
    """The same as --cpu_threads."""
    tokenizers_parallelism: bool | None = None
    """Whether the tokenizers library may use several threads."""
    tp_size: PositiveInt = 1
    """Tensor parallelism: the number of ranks that split each weight matrix. It must divide the number of attention
    heads. Keep these ranks on one machine."""
    pp_size: PositiveInt = 1
    """Pipeline parallelism: the number of ranks that split the layers."""
    cp_size: PositiveInt = 1
    """Context parallelism: the number of ranks that split each sequence."""

    # The project and the sizes keep their names. They are here because the W&B run's name depends on them.
    renames = {name: name for name in ("wandb_project", "tp_size", "pp_size", "cp_size")}
    renames |= {"omp_num_threads": "cpu_threads"}

    def translate(self, world_size: int) -> dict[str, Any]:
        values = super().translate(world_size)
        if self.tokenizers_parallelism is not None:
            os.environ["TOKENIZERS_PARALLELISM"] = str(self.tokenizers_parallelism).lower()
        if self.use_wandb:
            values.setdefault("wandb_project", "picotron_tutorial")
        if self.run_name and "wandb_project" not in values:  # The tutorial accepts this, so only warn.
            logger.warning("--run_name has no effect without --use_wandb. The run's folder is --output_dir.")
        elif self.use_wandb or self.run_name:
            dp = max(1, world_size // (self.pp_size * self.cp_size * self.tp_size))
            rank = (self.pp_size - 1) * self.cp_size * self.tp_size  # The last stage's first rank logs.
            grid = f"DP({dp})-PP({self.pp_size})-TP({self.tp_size})-Rank({rank})"
            values["wandb_run_name"] = f"{self.run_name or 'default_run'}_{grid}"
        return values
