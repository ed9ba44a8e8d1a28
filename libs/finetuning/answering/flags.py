"""The flags of `ladle generate`, and those that it shares with `ladle chat` and `ladle serve`."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, FiniteFloat, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from libs.data.chat.conversation import AnswerTurn
from libs.finetuning.rewarding import EpisodeFlags, RewardFlags
from libs.training import ComputeFlags
from libs.training.flags.chat import ImageFlags, RecordFlags


class ModelFlags(ImageFlags, ComputeFlags):
    checkpoint: str
    """The model: a run's folder, one of its checkpoints, an adapter, or a transformers model's folder or Hub name."""
    chat_template: str | None = None
    """Another chat template than the model's own: a Jinja file, a model's name or folder, or chatml (which supports
    tools)."""
    base_model: str | None = None
    """The base model of --checkpoint, if it is no longer where it was during training."""
    trust_remote_code: bool = False
    """Allow transformers to run the Python code that comes with a model."""


class AnswerFlags(ModelFlags):
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. With 0, the most likely token is always chosen."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the most likely tokens whose probabilities add up to this value."""
    seed: NonNegativeInt = 0
    """The random seed for sampling."""

    def unused(self) -> dict[str, str]:
        changed = self.model_dump(include={"top_p", "seed", "num_samples", "top_k"}, exclude_defaults=True)
        return {} if self.temperature else dict.fromkeys(changed, "add a --temperature above 0")


class GenerateFlags(EpisodeFlags, RewardFlags, RecordFlags, AnswerFlags):
    checkpoint: str
    """The model: a run's folder, one of its checkpoints, an adapter, or a transformers model's folder or Hub name.
    For a run, --system, --columns, --ignore_keys and --plain_text default to the values that it was trained with."""
    data_path: str | None = None
    """The prompts, or training records: files, folders or globs. The default is the run's validation data: its
    --dev_path, or the examples that its --val_set_size held out."""
    output_path: str
    """The JSON Lines file to write, with one row for each record. If the same command was interrupted, it continues.
    With --keep_best FILE, the default is FILE.samples."""
    keep_best: str | None = None
    """Also write each prompt's best answer by --reward to this JSON Lines file, as a record to fine-tune on."""
    min_reward: FiniteFloat | None = None
    """With --keep_best, leave out a prompt whose best answer has a lower reward than this."""
    baseline: str | None = None
    """A second model, named like --checkpoint, that answers the same prompts. With --reward, the two are compared.
    Each model uses its own tokenizer, and its own chat template unless you give --chat_template."""
    answer_turn: AnswerTurn = "last"
    """The assistant turn that the model has to generate, which is also the reference answer: the last of each
    conversation, or the first that calls a tool. tool_call skips the conversations that call none."""
    max_examples: PositiveInt | None = None
    """Answer only this many records, from the start of the data. Of held-out examples, this takes a random sample."""
    num_samples: Annotated[int, Field(ge=1, le=2**16)] = 1
    """How many answers to sample for each prompt. With several, --temperature defaults to 1, and --reward also reports
    pass@k."""
    top_k: NonNegativeInt = 0
    """Sample only from this many of the most likely tokens. 0 keeps all."""
    timeout_minutes: PositiveFloat = 30
    """The longest that one call of a reward function may take, or that an episode may stand still."""
    plain_text: bool = False
    """Continue a prompt that is a string as it is, without the chat template. Use this for a base model."""
    skip_bad_records: bool = False
    """Go on past a record that is broken, has no prompt, or is too long for either model. Its row then has no
    completions, and says why. By default the first such record is an error."""

    @model_validator(mode="before")
    @classmethod
    def _fit_sampling(cls, values: Any) -> Any:
        defaults: dict[str, Any] = {} if str(values.get("num_samples", 1)) == "1" else {"temperature": 1.0}
        return defaults | ({"output_path": f"{best}.samples"} if (best := values.get("keep_best")) else {}) | values

    @model_validator(mode="after")
    def _check_keep_best(self) -> Self:
        files = [Path(each).expanduser().resolve() for each in (self.keep_best, self.output_path) if each]
        if len(set(files)) < len(files):
            raise ValueError("--keep_best and --output_path must be two files")
        return self

    def unused(self) -> dict[str, str]:
        need_rewards = ["reward_weights", *("timeout_minutes", "keep_best") * (not self.writes_prompts)]
        scoring = dict.fromkeys([] if self.reward else need_rewards, "add --reward")
        scoring |= {} if self.keep_best else {"min_reward": "add --keep_best"}
        return super().unused() | scoring
