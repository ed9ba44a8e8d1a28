"""Show the pairs as training will see them, without loading any weights.

This prints a few pairs with their trained tokens marked, the lengths of the pairs, and a table of what was
read, trained and left out. It takes train.py's presets, and train.py's flags for the tokenizer, the data and the
batch, so what you inspect is what you train on.
"""

from pydantic import NonNegativeInt

from config import Settings
from libs.finetuning import ModelSource, flags_without_effect_on_data, show_data
from libs.training import main


class InspectSettings(Settings):
    examples: NonNegativeInt = 3
    """How many pairs to show. They are the first ones that training would read."""

    def unused(self) -> dict[str, str]:
        return flags_without_effect_on_data(self, "examples", "plain_text", "loss") | super().unused()


def inspect_data(settings: InspectSettings) -> None:
    data = settings.load_data(ModelSource(settings, weights=False).tokenizer)
    show_data(data, settings, settings.examples)


if __name__ == "__main__":
    main(inspect_data, InspectSettings)
