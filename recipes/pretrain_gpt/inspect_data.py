"""Show the text that one training step reads, with the source of each row. No model is built.

    python inspect_data.py --output_dir runs/first --step 310

With --output_dir, the settings are that run's. Without it, give train.py's flags, to see a run before it starts.
"""

from pydantic import PositiveInt

from config import Settings
from libs.pretraining import show_step
from libs.training import main
from train import load_data


class InspectSettings(Settings):
    step: PositiveInt = 1
    """The step to show."""


if __name__ == "__main__":
    main(lambda settings: show_step(settings, settings.step, load_data), InspectSettings)
