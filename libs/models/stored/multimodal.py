"""The language model inside a multimodal checkpoint.

Ladle trains that language model alone, as the text-only class that transformers has for it. The vision and audio
towers stay on disk. So a parameter has two names: `model.layers.0.mlp.up_proj.weight` in the text-only class, and
`model.language_model.layers.0.mlp.up_proj.weight`, say, in the whole model.
"""

import copy
import inspect
import re
from typing import Any

import torch


def text_config_of(config: Any) -> Any:
    """The config of the language model, if transformers can run that model both alone and inside the whole one.

    Any other config is returned as it is.
    """
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    text = getattr(config, "text_config", None)
    if text is None or type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        return config
    if (auto_class := _auto_class(config)) is None:
        return config
    inputs = inspect.signature(auto_class._model_mapping[type(config)].forward).parameters
    needs_image = any(name.startswith("pixel") and value.default is value.empty for name, value in inputs.items())
    return config if needs_image else text


def auto_class_of(config: Any) -> Any:
    """The class whose `from_pretrained` loads a checkpoint of `config` with all of its towers."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM if text_config_of(config) is config else _auto_class(config)


def build_whole(config: Any, trust_remote_code: bool) -> Any:
    """transformers' model with all of its towers, entirely on the meta device."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return auto_class_of(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code, **options)


class TextNames:
    """Translates the names of modules and tensors between the text-only class and the whole model.

    A name that is already in the wanted form, or that belongs to another tower, is returned unchanged.
    """

    def __init__(self, text_model: Any = None, whole_model: Any = None) -> None:
        """Without the two models, the checkpoint is not multimodal, and no name changes."""
        self._to_whole: dict[str, str] = {}
        if text_model is not None:
            (body, head), (whole_body, whole_head) = _body_and_head(text_model), _body_and_head(whole_model)
            parts = {name.partition(".")[0] for name in text_model.get_submodule(body).state_dict()}
            self._to_whole = {f"{body}.{part}": f"{whole_body}.{part}" for part in sorted(parts)} | {head: whole_head}
        self._to_text = {whole: text for text, whole in self._to_whole.items()}

    def whole(self, name: str) -> str:
        return _replace_prefix(name, self._to_whole)

    def text(self, name: str) -> str:
        return _replace_prefix(name, self._to_text)

    def other_towers(self) -> str:
        """A regular expression for every module of the whole model that is not part of the language model."""
        return rf"(?!({'|'.join(map(re.escape, self._to_text))})(\.|$)).*"


def _auto_class(config: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM

    classes = (AutoModelForImageTextToText, AutoModelForMultimodalLM, AutoModelForCausalLM)
    return next((auto_class for auto_class in classes if type(config) in auto_class._model_mapping), None)


def _body_and_head(model: Any) -> tuple[str, str]:
    """The names of the innermost transformers model that holds the embedding, and of the head."""
    from transformers import PreTrainedModel

    names = {module: name for name, module in model.named_modules()}
    embedding = names[model.get_input_embeddings()]
    bodies = (n for module, n in names.items() if isinstance(module, PreTrainedModel) and embedding.startswith(f"{n}."))
    return max(bodies, key=len), names[model.get_output_embeddings()]


def _replace_prefix(name: str, prefixes: dict[str, str]) -> str:
    for old, new in prefixes.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name
