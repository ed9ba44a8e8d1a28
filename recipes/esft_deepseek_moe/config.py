"""The flags of train.py. The flags that all recipes share are in `libs.training`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from libs.training import ChatTrainSettings, Flags
from original_flags import TrainEpFlags
from toy import DEFAULT_STEPS

_TOP_P = {"token": 0.2, "gate": 0.1}


class SelectionFlags(Flags):
    """The flags that choose which experts train. train.py and select_experts.py share them."""

    selection: Literal["scored", "random", "all"] = "scored"
    """How to choose the experts. scored is ESFT: it takes the experts that the task uses most. The other two are the
    paper's baselines: random takes the same number in each layer at random, and all trains every expert."""
    score_function: Literal["token", "gate"] = "token"
    """How to score an expert: by its share of the router's choices (token), or by its mean gate weight (gate)."""
    top_p: PositiveFloat | None = None
    """In each layer, take the best experts until their scores add up to this. The default is 0.2 with
    --score_function token, and 0.1 with gate."""
    score_tokens: PositiveInt = 131072
    """Compute the scores on about this many tokens of the task."""
    train_shared_experts: bool = False
    """Also train the shared experts, which every token passes through."""
    train_non_expert_modules: bool = False
    """Also train everything that is not an expert: attention, norms, embeddings and the routers."""

    @model_validator(mode="after")
    def _check_top_p(self) -> Self:
        if self.score_function == "token" and self.threshold > 1:
            raise ValueError(f"--top_p {self.top_p} is over 1, which is the sum of a layer's token scores")
        return self

    @property
    def threshold(self) -> float:
        return self.top_p or _TOP_P[self.score_function]

    def unused(self) -> dict[str, str]:
        names = ("score_function", "top_p", "score_tokens") if self.selection == "all" else ()
        return super().unused() | dict.fromkeys(names, "--selection all needs no scores")


class Settings(SelectionFlags, ChatTrainSettings):
    base_model_path: str | None = None
    """The mixture-of-experts model to fine-tune: a folder, or a name on the Hugging Face Hub. An ESFT adapter's experts
    are trained further. The default is a toy model, which is pretrained on first use and then cached."""
    toy_steps: PositiveInt = DEFAULT_STEPS
    """The number of steps for which the toy model is pretrained."""
    train_dataset: str | None = None
    """The task's data: files, folders or globs. The default is a built-in task: writing a function's docstring."""
    general_dataset: str | None = None
    """General data, on which forgetting is measured, and which --general_weight mixes into training. The default is
    Python's own documentation and source code."""
    general_weight: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The fraction of the training examples that come from the general data. The paper uses 0.5."""
    expert_config: str | None = None
    """A JSON file that lists the experts to train. Without it, the run scores the experts and selects them itself."""
    balance_loss_weight: NonNegativeFloat | None = None
    """The weight of the load-balancing loss, which is added if the routers train. The default is the model's own."""
    ep_size: PositiveInt = 1
    """Expert parallelism: spread the experts over this many ranks. It must divide the number of ranks."""
    full_micro_batches: PositiveInt | None = None
    """Give the batch size as train_ep.py does: a step has as many examples as fill this many micro-batches per rank."""
    export_best: bool = False
    """Make the adapter from the checkpoint with the lowest validation loss, instead of from the last step. Only the
    steps that are both evaluated and saved count, so give --save_interval the value of --eval_interval."""
    learning_rate: PositiveFloat = 3e-5
    """The peak learning rate. For the toy model, the default is 1e-2."""

    run_kind = "esft"
    never_used = {"export_dtype": "an adapter is always float32. Give this flag to merge.py"}
    originals = {"deepseek_v2_lite": TrainEpFlags}
    alternatives = (
        *ChatTrainSettings.alternatives,
        (("global_batch_size", "gradient_accumulation_steps"), ("full_micro_batches",)),
    )
    not_stored = ChatTrainSettings.not_stored | {"full_micro_batches"}
    largest = ChatTrainSettings.largest | {"toy_steps": 10**6}
    # Paths may change on resume, because the run checks their content: the tokens, the base's weights and the experts.
    free_on_resume = ChatTrainSettings.free_on_resume | {
        *("base_model_path", "train_dataset", "general_dataset", "expert_config"),
        *("ep_size", "full_micro_batches", "export_best"),
    }

    @model_validator(mode="before")
    @classmethod
    def _toy_learns_faster(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values if values.get("base_model_path") else {"learning_rate": 1e-2} | values

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if self.base_model_path:
            unused["toy_steps"] = "--base_model_path gives the base model"
        if self.expert_config:
            unused |= dict.fromkeys(SelectionFlags.model_fields, "--expert_config says what trains")
        if not (self.expert_config or self.train_non_expert_modules or self.init_from):
            unused["balance_loss_weight"] = "the routers are frozen. Add --train_non_expert_modules"
        if not (self.eval_interval and self.save_interval):
            unused["export_best"] = "only the last step is evaluated and saved. Set --eval_interval and --save_interval"
        if not (self.dev_path or self.val_set_size):
            why = "the task has no validation data. Add --val_set_size or --dev_path"
            unused |= dict.fromkeys(("export_best", "eval_interval"), why)
        return unused
