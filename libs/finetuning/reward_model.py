"""Reward models as `--reward`: a run of the reward_model recipe, or any of transformers' sequence classifiers."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from libs.data import Branch, Forest, Prompt, RecordError, pack
from libs.data.chat.conversation import Message, image_keys
from libs.data.chat.encoding import without_padding
from libs.errors import UserError
from libs.finetuning.contents import read_contents
from libs.finetuning.positions import max_positions
from libs.finetuning.source import ModelSource
from libs.generation import Answer, Rewards
from libs.generation.rewards.builtin import BUILTIN
from libs.generation.rewards.scoring import Scorer
from libs.kernels.matmul import fastest_matmuls
from libs.models import Pretrained
from libs.models.classifier import SCORE_WEIGHT, is_classifier
from libs.models.weight_files import model_files
from libs.parallel.mesh import choose_device
from libs.training import ComputeFlags

logger = logging.getLogger(__name__)

_ROW_TOKENS = 4096
_LONGEST = 32768  # For a model whose config sets no limit.
_Item = tuple[Prompt, Answer]


def open_rewards(flags: Any, *, weights: bool = True) -> Rewards:
    """What the `RewardFlags` of a script name, models included. A dry run passes `weights=False`."""
    compute = ComputeFlags(device=flags.device, dtype=flags.dtype, kernels=flags.kernels)
    specs = [
        _open(spec, compute, flags.trust_remote_code, weights) if _names_model(spec) else spec for spec in flags.reward
    ]
    return Rewards(specs, flags.reward_weights, flags.timeout_minutes)


def _names_model(spec: str) -> bool:
    is_path = "/" in spec and ":" not in spec and not spec.endswith(".py")
    return spec not in BUILTIN and (is_path or Path(spec).expanduser().is_dir())


def _open(name: str, compute: ComputeFlags, trust_remote_code: bool, weights: bool) -> Scorer:
    found = read_contents(name, None, trust_remote_code)
    if not (found.checkpoint or found.experts or found.settings.lora_adapter):
        base = Pretrained(name, trust_remote_code, weights)
        if is_classifier(base.whole_config.architectures) and base.shapes.get(SCORE_WEIGHT, (0,))[0] != 1:
            return Scorer(_short(name), model_files(base.folder), _PaddedScorer(base, compute))
    source = ModelSource.open(name, None, trust_remote_code, weights=weights, any_head=True)
    if not source.classifier:
        raise UserError(
            f"--reward {name} is a language model. Train a reward model from it with the reward_model recipe."
        )
    return Scorer(_short(name), source.weight_files(), _ForestScorer(source, compute))


def _short(name: str) -> str:
    return Path(name).expanduser().resolve().name


class _ForestScorer:
    """A decoder, which computes the prompt of a group once. Its weights are loaded at the first call."""

    def __init__(self, source: ModelSource, compute: ComputeFlags) -> None:
        self._source, self._compute = source, compute
        self._limit, self._has_cut = max_positions(source.base) or _LONGEST, False

    @cached_property
    def _model(self) -> Any:
        device = choose_device(self._compute.device)
        return self._source.load(self._compute.kernels_on(device), self._compute.dtype_on(device), self._limit)

    @torch.no_grad()
    def __call__(self, items: Sequence[_Item]) -> list[float]:
        model, sequences = self._model, [np.array(self._ids(*item)) for item in items]
        device, scores = model.kernels.device, []
        rows = pack(sequences, _ROW_TOKENS, 1).rows[0]
        with fastest_matmuls(device, model), torch.autocast(device.type, model.dtype, model.dtype != torch.float32):
            for row in rows:
                forest = Forest.of([Branch(sequences[at], np.zeros(len(sequences[at]), bool)) for at in row])
                scores.append(model(forest.to(device), output="scores"))
        return _in_order(scores, rows)

    def _ids(self, prompt: Prompt, answer: Answer) -> list[int]:
        source, messages = self._source, _conversation(prompt, answer)
        try:
            text = source.template.render(messages, prompt.tools) if source.reads_chats else "".join(_texts(messages))
        except RecordError as error:
            raise UserError(f"{prompt.where}: the reward model {source.base.name} cannot read it: {error}") from None
        ids = source.tokenizer.encode(text, add_special_tokens=not source.reads_chats, verbose=False)
        ids = without_padding(ids, source.pad_token_id) or ids[:1]
        if len(ids) > self._limit and not self._has_cut:
            self._has_cut = True
            logger.warning(
                "%s: the reward model reads only the last %d tokens of such a long chat.", prompt.where, self._limit
            )
        return ids[-self._limit :]


class _PaddedScorer:
    """Any other classifier, such as an encoder, run by transformers. Of two labels, the second means good."""

    def __init__(self, base: Pretrained, compute: ComputeFlags) -> None:
        self._base, self._compute, self._tokenizer = base, compute, base.tokenizer()
        if (labels := base.whole_config.num_labels) > 2:
            raise UserError(
                f"--reward {base.name} has {labels} labels. Write a function that turns them into a reward."
            )
        self._limit = min(self._tokenizer.model_max_length, max_positions(base) or _LONGEST)
        self._tokenizer.truncation_side, self._tokenizer.padding_side = "left", "right"

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModelForSequenceClassification

        base, device = self._base, choose_device(self._compute.device)
        options = {"dtype": self._compute.dtype_on(device), "trust_remote_code": base.trust_remote_code}
        model, report = AutoModelForSequenceClassification.from_pretrained(
            base.folder, output_loading_info=True, **options
        )
        if missing := report["missing_keys"]:
            raise UserError(
                f"--reward {base.name} lacks {min(missing)}. If it has its own code, pass --trust_remote_code."
            )
        return model.to(device).eval()

    @torch.no_grad()
    def __call__(self, items: Sequence[_Item]) -> list[float]:
        model, tokenizer, encoded = self._model, self._tokenizer, [self._encode(*item) for item in items]
        order = sorted(range(len(items)), key=lambda at: len(encoded[at]["input_ids"]))
        can_pad = tokenizer.pad_token_id is not None and tokenizer.pad_token_id == model.config.pad_token_id
        size = max(1, can_pad * _ROW_TOKENS // len(encoded[order[-1]]["input_ids"]))
        rows, scores = [order[start : start + size] for start in range(0, len(order), size)], []
        for row in rows:
            batch = tokenizer.pad([encoded[at] for at in row], padding=can_pad, return_tensors="pt")
            logits = model(**batch.to(model.device)).logits.float()
            scores.append(logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0])
        return _in_order(scores, rows)

    def _encode(self, prompt: Prompt, answer: Answer) -> Any:
        tokenizer, messages = self._tokenizer, _conversation(prompt, answer)
        options = {"truncation": True, "max_length": self._limit}
        if tokenizer.chat_template:
            return tokenizer.apply_chat_template(messages, prompt.tools, return_dict=True, **options)
        return tokenizer(*_texts(messages) if tokenizer.sep_token else ["".join(_texts(messages))], **options)


def _conversation(prompt: Prompt, answer: Answer) -> list[Message]:
    if image_keys(prompt.messages):
        raise UserError(
            f"{prompt.where}: it has an image, and a reward model reads only text. Write a reward function."
        )
    if answer.episode:
        return [*(answer.episode.prompt or prompt.messages), *answer.episode.messages]
    *before, last = prompt.messages
    if last["role"] == "assistant" and "tool_calls" not in last:  # The prompt gave the start of the answer.
        return [*before, last | {"content": last["content"] + answer.text}]
    return [*before, last, answer.message or {"role": "assistant", "content": answer.text}]


def _texts(messages: list[Message]) -> tuple[str, str]:
    """The prompt and the answer, for a model without a chat template."""
    return "\n\n".join(message["content"] for message in messages[:-1]), messages[-1]["content"]


def _in_order(scores: list[Tensor], rows: Sequence[Sequence[int]]) -> list[float]:
    return torch.cat(scores).cpu()[np.argsort(np.concatenate(rows))].tolist()
