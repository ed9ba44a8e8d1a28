"""This recipe's flags."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from libs.data import ChatData
from libs.finetuning import EpisodeFlags, FinetuneSettings, RewardFlags

_BUILTIN_TASK_NEW_TOKENS = 4
_URL = re.compile(r"https?://([\w.-]+|\[[\da-f:]+\])(?::(?P<port>\d{1,5}))?(/[\w./~-]*)?", re.ASCII)


class Settings(EpisodeFlags, RewardFlags, FinetuneSettings):
    """The flags for the model, LoRA, sharding and chat data are inherited. `train.py --help` lists them all."""

    data_path: str | None = None
    """The prompts: files, folders or globs. Their other keys go to the reward functions. Without this flag, the run
    trains for 30 steps on a small built-in task, with --reward exact and --max_new_tokens 4, or on the tasks that an
    --environment or an --agent makes up. --global_batch_size counts prompts."""
    plain_text: bool = False
    """Continue a prompt that is a string as it is, without the chat template. Use this for a base model, or if your
    prompts already have the template applied."""
    num_generations: Annotated[int, Field(ge=2, le=2**16)] = 8
    """How many answers to sample for each prompt. Each is compared with the others of its group."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. The loss uses the same distribution."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the most likely tokens whose probabilities add up to this."""

    loss: Literal["dapo", "grpo", "dr_grpo", "cispo", "gspo"] = "dapo"
    """The policy-gradient loss. losses.py has each formula."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the model as the run began. With 0, no reference is kept or run."""
    updates_per_batch: PositiveInt = 1
    """How many optimizer updates to make on each step's samples."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """From a batch's second update on, the probability ratio is clipped below at 1 - this."""
    clip_high: NonNegativeFloat | None = None
    """The ratio is clipped above at 1 + this. The default is --clip_low, or 4 for cispo."""
    mask_truncated: bool = False
    """Do not train on samples that were cut off at --max_new_tokens or, in an episode, at --max_turns or --seq_len."""

    sampler_url: str | None = None
    """Sample on this vLLM server, such as http://localhost:8000, one step ahead of training. It needs LoRA. The
    server's key, if it has one, comes from the environment variable VLLM_API_KEY."""
    sampler_timeout: PositiveFloat = 600
    """The seconds to wait for one of the server's answers before asking again, and for a server that is down."""
    max_sampler_ratio: Annotated[float, Field(ge=1)] = 2.0
    """A token's loss is weighted by its probability in the trainer over that on the server, up to this limit."""
    deepspeed_config: str | None = None
    """Refused: GRPO does not run on DeepSpeed. Use --fsdp to shard the model."""

    run_kind = "grpo"
    builtin_task_steps = 30
    free_on_resume = FinetuneSettings.free_on_resume | {"sampler_url", "sampler_timeout"}
    never_used = {
        "lora_dropout": "GRPO trains with all dropout off",
        "last_turn_only": "only the sampled answer is trained",
        "eval_micro_batch_size": "evaluation generates, and sizes its own batches",
    }

    @model_validator(mode="before")
    @classmethod
    def _fit_builtin_task(cls, values: Any) -> Any:
        builtin = {"reward": ["exact"], "max_new_tokens": _BUILTIN_TASK_NEW_TOKENS}
        return values if any(map(values.get, ("data_path", "environment", "agent"))) else builtin | values

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if not (self.reward or self.writes_prompts):
            raise ValueError(
                "--reward is needed: exact, last_number, math, tool_calls, FILE.py:FUNCTION, or a reward model"
            )
        if self.deepspeed_config:
            raise ValueError("grpo does not run on DeepSpeed. Remove --deepspeed_config: --fsdp shards the model too")
        if self.max_new_tokens >= self.seq_len:
            raise ValueError(f"--seq_len {self.seq_len} must have room for the prompt and --max_new_tokens")
        if self.overlong == "cut" or self.random_concat_ratio:
            raise ValueError("a prompt cannot be cut or joined to another. Remove --overlong and --random_concat_ratio")
        url = _URL.fullmatch(self.sampler_url or "")  # It is stored and logged, so it may hold no secret.
        if self.sampler_url is not None and not (url and int(url["port"] or 0) < 2**16):
            raise ValueError("--sampler_url must be like http://HOST:PORT, with no password. Put a key in VLLM_API_KEY")
        if self.sampler_url and not (self.lora_rank or self.lora_adapter):
            raise ValueError("--sampler_url can send the server only a LoRA adapter. Add --lora_rank 16")
        return self

    def unused(self) -> dict[str, str]:
        rules = [
            (self.updates_per_batch == 1, "clip_low", "the ratio is 1 unless --updates_per_batch is over 1"),
            (self.updates_per_batch == 1, "clip_high", "the ratio is 1 unless --updates_per_batch is over 1"),
            (self.loss == "cispo", "clip_low", "cispo clips the ratio only above"),
            (not self.sampler_url, "sampler_timeout", "add --sampler_url"),
            (not self.sampler_url, "max_sampler_ratio", "add --sampler_url"),
        ]
        return super().unused() | {name: why for applies, name, why in rules if applies}

    @property
    def ratio_limits(self) -> tuple[float, float]:
        default = 4.0 if self.loss == "cispo" else self.clip_low
        return 1 - self.clip_low, 1 + (default if self.clip_high is None else self.clip_high)

    def load_data(self, tokenizer: Any) -> ChatData:
        """The tokenized training and validation prompts."""
        return ChatData(
            self.chat_options(self.data_path, kind="prompts", optional_prompt=self.writes_prompts), tokenizer
        )
