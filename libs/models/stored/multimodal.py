"""The language model inside a multimodal checkpoint.

Ladle trains that language model as the text-only class that transformers has for it. So a parameter has two names:
`model.layers.0.mlp.up_proj.weight` in the text-only class, and `model.language_model.layers.0.mlp.up_proj.weight`, say,
in the whole model. If the vision tower trains too, its parameters have the whole model's names after `tower.`.
"""

import copy
import inspect
import re
from functools import cache
from typing import Any

import torch
from torch import nn

from libs.models.structure import body_and_head

TOWER = "tower."


def text_config_of(config: Any) -> Any:
    """The config of the language model, if transformers can run that model both alone and inside the whole one.

    Any other config is returned as it is.
    """
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    text = getattr(config, "text_config", None)
    if text is None or config.is_encoder_decoder:
        return config
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING and (
        type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or not is_headless(text)
    ):
        return config
    if (auto_class := _auto_class(config)) is None:
        return config
    inputs = inspect.signature(auto_class._model_mapping[type(config)].forward).parameters
    needs_image = any(name.startswith("pixel") and value.default is value.empty for name, value in inputs.items())
    return config if needs_image else text


def is_headless(config: Any) -> bool:
    """Whether this is a language model that transformers has only inside a multimodal one, and without its head."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING

    is_decoder = config.base_config_key == "text_config" and hasattr(config, "rope_parameters")
    return is_decoder and type(config) in MODEL_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING


def causal_class_of(config: Any) -> Any:
    """The class whose `from_config` builds the language model of `config`, with its head."""
    from transformers import AutoModelForCausalLM

    return _class_with_head() if is_headless(config) else AutoModelForCausalLM


@cache
def _class_with_head() -> Any:
    from transformers import AutoModel, PreTrainedModel
    from transformers.modeling_outputs import CausalLMOutputWithPast

    class TextForCausalLM(PreTrainedModel):
        base_model_prefix, _supports_sdpa = "model", True

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.model = AutoModel.from_config(config)
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()
            if getattr(config, "tie_word_embeddings", False):
                self.lm_head.weight = self.model.get_input_embeddings().weight

        @classmethod
        def from_config(cls, config: Any, trust_remote_code: bool, **options: Any) -> Any:
            return cls._from_config(config, **options)

        def forward(self, input_ids: torch.Tensor, **options: Any) -> Any:
            return CausalLMOutputWithPast(logits=self.lm_head(self.model(input_ids=input_ids, **options)[0]))

    return TextForCausalLM


def auto_class_of(config: Any) -> Any:
    """The class whose `from_pretrained` loads a checkpoint of `config` with all of its towers."""
    return causal_class_of(config) if text_config_of(config) is config else _auto_class(config)


def build_whole(config: Any, trust_remote_code: bool) -> Any:
    """transformers' model with all of its towers, entirely on the meta device."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return auto_class_of(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code, **options)


class TextNames:
    """Translates the names of modules and tensors between the text-only class and the whole model.

    A name that is already in the wanted form, or that belongs to an audio tower, is returned unchanged.
    """

    def __init__(self, text_model: Any = None, whole_model: Any = None) -> None:
        """Without the two models, the checkpoint is not multimodal, and no name changes."""
        self._to_whole: dict[str, str] = {}
        self._to_tower: dict[str, str] = {}
        if text_model is not None:
            (body, head), (whole_body, whole_head) = body_and_head(text_model), body_and_head(whole_model)
            parts = {name.partition(".")[0] for name in text_model.get_submodule(body).state_dict()}
            self._to_whole = {f"{body}.{part}": f"{whole_body}.{part}" for part in sorted(parts)} | {head: whole_head}
            beside = (name for name in parts_beside(whole_model, whole_body) if "audio" not in name)
            self._to_tower = {name: TOWER + name for name in beside if name != whole_head}
        self._to_text = {whole: text for text, whole in self._to_whole.items()}

    def whole(self, name: str) -> str:
        return _replace_prefix(name, self._to_whole).removeprefix(TOWER)

    def text(self, name: str) -> str:
        return _replace_prefix(name, self._to_text | self._to_tower)

    def other_towers(self) -> str:
        """A regular expression for every module of the whole model that is not part of the language model."""
        return rf"(?!({'|'.join(map(re.escape, self._to_text))})(\.|$)).*"


def _auto_class(config: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM

    classes = (AutoModelForImageTextToText, AutoModelForMultimodalLM, AutoModelForCausalLM)
    return next((auto_class for auto_class in classes if type(config) in auto_class._model_mapping), None)


def parts_beside(model: Any, body: str) -> list[str]:
    """The names of the largest modules, and of the tensors, that are neither in the module `body` nor around it."""
    parts = []
    for name in model.state_dict():
        prefixes = (".".join(name.split(".")[:count]) for count in range(1, name.count(".") + 2))
        parts.append(next(prefix for prefix in prefixes if not body.startswith(f"{prefix}.")))
    return [part for part in dict.fromkeys(parts) if part != body]


def _replace_prefix(name: str, prefixes: dict[str, str]) -> str:
    for old, new in prefixes.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name
