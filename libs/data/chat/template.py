"""Chooses the chat template that `--chat_template` names, and tells recipes what they need to know about it."""

import inspect
import logging
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from libs.data.chat.rendering.probes import ANSWER, CALLER, REASONING, RESULT, SYSTEM, TOOLS, USER
from libs.data.chat.rendering.renderer import Renderer
from libs.data.files.text_files import read_json, read_text
from libs.errors import UserError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

logger = logging.getLogger(__name__)

BUILTIN_TEMPLATES = {path.stem: path for path in sorted(Path(__file__).parent.glob("templates/*.jinja"))}
_DEFAULT_TEMPLATE = "esft"


class ChatTemplate(Renderer):
    """Renders conversations with a tokenizer's chat template.

    `source` is a built-in template's name, a file, or a model's name or folder. That template is set on `tokenizer`,
    so saving the tokenizer exports the template that training used. Without `source`, the tokenizer keeps its own.
    `kwargs` are extra variables for the template, such as `enable_thinking`.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerFast",
        source: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not tokenizer.is_fast:
            raise UserError(f"{tokenizer.name_or_path}: chat data needs a model that has a tokenizer.json.")
        if not source and not tokenizer.chat_template:
            source = _DEFAULT_TEMPLATE
            logger.info('The model has no chat template, so turns are "User: ..." and "Assistant: ...".')
        if source and (text := read_template(source)) != tokenizer.chat_template:
            tokenizer.chat_template = text
            tokenizer.response_template = None  # It said how to parse the answers of the former template.
        name = f"chat template {source}" if source else "model's chat template"
        for key in kwargs or {}:
            if fault := variable_fault(tokenizer, key):
                raise UserError(f'--chat_template_kwargs: "{key}" {fault}. Remove it.')
        super().__init__(tokenizer, name, dict(kwargs or {}))

    @property
    def stop_token_ids(self) -> list[int]:
        """Every token that generation has to stop at: the one that ends an answer, then any other that ends a call."""
        return self.tokenizer.convert_tokens_to_ids(list(self.turn_endings))

    @cached_property
    def start_token_id(self) -> int | None:
        """The token that opens a sequence and appears nowhere else.

        It is None for SmolLM2, whose `bos_token` opens every turn.
        """
        ids = self.ids_of(self.try_render([USER, ANSWER, USER, ANSWER]))
        return None if ids.count(self.tokenizer.bos_token_id) > 1 else self.tokenizer.bos_token_id

    @cached_property
    def token_ids(self) -> list[int]:
        """The tokenizer's added tokens that the template writes, such as <|im_start|>."""
        render = self.try_render
        reasoned = self.reasoning.place(ANSWER | {"reasoning_content": REASONING})
        texts = [render(messages) for messages in ([USER, ANSWER], [SYSTEM, USER, ANSWER], [USER, reasoned])]
        texts += [render([USER], prompt=True), render([USER, CALLER, RESULT, ANSWER], TOOLS)]
        return sorted(self.added_ids.intersection(self.ids_of("".join(texts))))

    @cached_property
    def renders_tools(self) -> bool:
        return "marker_purpose" in self.try_render([USER], TOOLS, prompt=True)


def variable_fault(tokenizer: "PreTrainedTokenizerFast", key: str) -> str | None:
    """Why `key` cannot be passed to the tokenizer's chat template as a variable, or None if it can."""
    if key != "documents" and key in ("messages", *inspect.signature(tokenizer.apply_chat_template).parameters):
        return "is set by Ladle itself for each example"
    return None if key in re.findall(r"\w+", str(tokenizer.chat_template)) else "is never read by the chat template"


def read_template(source: str) -> str | dict[str, str]:
    """The Jinja text that `--chat_template` names. For a model with several named templates, a dict of them."""
    path = Path(source).expanduser()
    if source in BUILTIN_TEMPLATES:
        return read_text(BUILTIN_TEMPLATES[source])
    if path.is_file() and path.suffix.lower() != ".json":
        return read_text(path)
    if path.is_file():
        config = read_json(path)
        template = config.get("chat_template") if isinstance(config, dict) else None
        if not isinstance(template, str):
            raise UserError(f'--chat_template {source}: this JSON file has no "chat_template" string.')
        return template
    choices = f"Give a Jinja file, a model's name or folder, or one of {', '.join(BUILTIN_TEMPLATES)}."
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and path.suffix not in (".jinja", ".j2", ".json")
    if not (path.is_dir() or is_hub_name):
        raise UserError(f"--chat_template {source}: no such file. {choices}")
    if template := _template_of_model(str(path)):
        return template
    raise UserError(f"--chat_template {source}: that model has no chat template. {choices}")


def _template_of_model(name: str) -> str | dict[str, str] | None:
    from transformers import AutoTokenizer

    # Try the local cache first. Without a network, a request to the Hub takes minutes to fail.
    for offline in (True, False):
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=offline, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = first_line(error)
        else:
            return tokenizer.chat_template
    raise UserError(f"--chat_template {name}: there is no such file, and it cannot be loaded as a model: {cause}")
