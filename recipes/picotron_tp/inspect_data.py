"""Show the text that one training step reads on all ranks, with the source of each row. One process is enough.

    python inspect_data.py --output_dir runs/first --step 310

With --output_dir, the settings are that run's. Without it, give train.py's flags, to see a run before it starts.
"""

from pydantic import PositiveInt

from config import Settings
from layout import Layout
from libs.data import TokenData
from libs.pretraining import show_step
from libs.training import main
from source import Source


class InspectSettings(Settings):
    step: PositiveInt = 1
    """The step to show."""


def load_data(settings: Settings) -> TokenData:
    return Source(settings.model_copy(update={"pretrained": False}), Layout()).read_data()


if __name__ == "__main__":
    main(lambda settings: show_step(settings, settings.step, load_data), InspectSettings)
