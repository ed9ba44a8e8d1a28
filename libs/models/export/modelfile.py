"""The Modelfile of a chat model, with which Ollama builds the prompts that the model was trained on.

Ollama does not run Jinja. So the template's layout is written as a Go template, as far as it has one (see layout.py).
"""

import json
import logging
import re
import shlex
from collections import Counter
from typing import Any, get_args

from libs.data import ChatTemplate
from libs.errors import UserError
from libs.models.download import read_model_json
from libs.models.export.allowed import MODELFILE
from libs.models.export.layout import (
    CHATS,
    WITH_BOTH,
    WITH_REASONING,
    WITH_SYSTEM,
    WITH_TOOLS,
    Layout,
    Reasoning,
    learn_layout,
)
from libs.models.pretrained import Pretrained

logger = logging.getLogger(__name__)

_CONVERT = "mkdir gguf && python PATH/TO/llama.cpp/convert_hf_to_gguf.py . --outfile gguf/model.gguf"
_SERVE = "llama-server -m gguf/model.gguf --jinja"
_KNOWN_SPLITS = [  # Llama 3's and Qwen2's.
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]

# In these, @KIND writes the text that comes before a piece of that kind.
_MESSAGES = """
{{- $last := "start" }}{{ $listed := false }}{{ $question := 0 }}
{{- range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ $question = $i }}{{ end }}{{ end }}
{{- range $i, $_ := .Messages }}@definitions@thinking
  {{- if eq .Role "system" }}@system{{ .Content }}
  {{- else if eq .Role "user" }}@user{{ .Content }}
  {{- else if eq .Role "tool" }}@tool{{ .Content }}
  {{- else if or .Content (not .ToolCalls) }}@assistant{{ .Content }}
  {{- end }}@calls
{{- end }}
{{- if ne $last "assistant" }}@end{{ end }}"""
_THINKING = """
  {{- if false }}<think>{{ .Thinking }}</think>{{ end }}{{/* Ollama finds the tags of reasoning here. */}}"""
_SHOWN_REASONING = """
  {{- if and .Thinking @shown }}@reasoning{{ .Thinking }}{{ end }}"""
# Ollama sorts a tool's properties and a call's arguments by name. The "required" list keeps its order, so it leads.
_DEFINITIONS = """
  {{- if false }}{{ if .ToolCalls }}@tag{{ end }}{{ end }}{{/* Ollama finds what opens a call here. */}}
  {{- if and (not $listed) (ne .Role "system") }}{{ $listed = true }}
    {{- range $.Tools }}@definition{{ template "function" .Function }}{{ end }}
  {{- end }}"""
_CALLS = """
  {{- range .ToolCalls }}{{ $name := .Function.Name }}{{ $order := "" }}{{ $map := .Function.Arguments }}
    {{- range $.Tools }}{{ if eq .Function.Name $name }}{{ $order = .Function.Parameters.Required }}{{ end }}{{ end }}
    {{- "" }}@call{{ $name }}@arguments@object
  {{- end }}"""
_OBJECT = """
    {{- "{" }}{{ $comma := "" }}
    {{- with $order }}{{ range $first := . }}{{ range $key, $value := $map }}
      {{- if eq $key $first }}@entry{{ end }}{{ end }}{{ end }}{{ end }}
    {{- range $key, $value := $map }}{{ $done := false }}
      {{- with $order }}{{ range . }}{{ if eq . $key }}{{ $done = true }}{{ end }}{{ end }}{{ end }}
      {{- if not $done }}@entry{{ end }}{{ end }}{{ "}" }}"""
_ENTRY = '{{ $comma }}{{ printf "%q: " $key }}{{ template "json" $value }}{{ $comma = ", " }}'
# Go's own JSON has no spaces, and escapes <, > and &. This is JSON as Jinja's tojson writes it.
_JSON = """
{{- define "function" }}{"name": {{ printf "%q" .Name }}
  {{- with .Description }}, "description": {{ printf "%q" . }}{{ end }}
  {{- with .Parameters }}{{ if .Type }}, "parameters": {"type": {{ printf "%q" .Type }}, "properties": {{ "" }}
    {{- template "properties" . }}{{ with .Required }}, "required": {{ template "json" . }}{{ end }}}{{ end }}{{ end }}}
{{- end }}
{{- define "properties" }}{{ $order := .Required }}{{ $map := .Properties }}@object{{ end }}
{{- define "json" }}{{ $kind := printf "%T" . }}{{ $comma := "" }}
  {{- if eq $kind "string" }}{{ printf "%q" . }}
  {{- else if eq $kind "[]interface {}" "[]string" "api.PropertyType" "[]api.ToolProperty" }}[
    {{- range . }}{{ $comma }}{{ template "json" . }}{{ $comma = ", " }}{{ end }}]
  {{- else if eq $kind "map[string]interface {}" }}{{ $order := "" }}{{ $map := . }}@object
  {{- else if ne $kind "api.ToolProperty" }}{{ json . }}
  {{- else }}{{ "{" }}
    {{- with .Type }}"type": {{ if eq (len .) 1 }}{{ json . }}{{ else }}{{ template "json" . }}{{ end }}
      {{- $comma = ", " }}{{ end }}
    {{- with .AnyOf }}{{ $comma }}"anyOf": {{ template "json" . }}{{ $comma = ", " }}{{ end }}
    {{- with .Items }}{{ $comma }}"items": {{ template "json" . }}{{ $comma = ", " }}{{ end }}
    {{- with .Enum }}{{ $comma }}"enum": {{ template "json" . }}{{ $comma = ", " }}{{ end }}
    {{- with .Description }}{{ $comma }}"description": {{ printf "%q" . }}{{ $comma = ", " }}{{ end }}
    {{- with .Properties }}{{ $comma }}"properties": {{ json . }}{{ end }}}
  {{- end }}
{{- end }}"""


def write_modelfile(export: Pretrained, tokenizer: Any, variables: dict[str, Any]) -> None:
    """Write the Modelfile of a chat model, and say in what it falls short. `variables` are those of the template."""
    if not tokenizer.chat_template:
        return
    try:
        template = ChatTemplate(tokenizer, None, variables)
        config = read_model_json(export.folder / "tokenizer_config.json")
        text, missing = go_template(template, bool(config.get("add_bos_token")))
    except UserError:
        text, missing = "", []
    options = f" --chat-template-kwargs {shlex.quote(json.dumps(variables))}" * bool(variables)
    way_out = f"llama.cpp runs the template itself. In the export's folder:\n  {_CONVERT}\n  {_SERVE}{options}"
    if not text:
        logger.warning("The export has no Modelfile: Ladle cannot write its chat template for Ollama. %s", way_out)
        return
    notes = [f"In Ollama, prompts equal training's except for {' and '.join(missing)}. {way_out}"] * bool(missing)
    if _is_split_otherwise(tokenizer):
        notes.append(
            "Ollama's importer would split this model's text into other tokens than training did. Convert it first, "
            f"in the export's folder:\n  {_CONVERT}\n  cp Modelfile gguf && ollama create NAME -f gguf/Modelfile"
        )
    for note in notes:
        logger.info("%s", note)
    lines = ["FROM .", *(f"# {line}" for note in notes for line in note.splitlines())]
    lines += ["PARAMETER repeat_penalty 1"]  # Ollama's default of 1.1 would change even greedy answers.
    stops = dict.fromkeys([*template.turn_endings, *tokenizer.convert_ids_to_tokens(export.stop_token_ids)])
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and stop.isprintable() and '"' not in stop]
    (export.folder / MODELFILE).write_text("\n".join([*lines, f'TEMPLATE """{text}"""\n']), encoding="utf-8")


def _is_split_otherwise(tokenizer: Any) -> bool:
    """Ollama gives a byte-level tokenizer a rule of its own, which parts " (" say, unless it knows the model's."""
    steps = tokenizer.backend_tokenizer.pre_tokenizer
    definition = steps.__getstate__().decode() if steps else ""
    return "ByteLevel" in definition and not any(json.dumps(rule) in definition for rule in _KNOWN_SPLITS)


def go_template(template: ChatTemplate, adds_bos: bool) -> tuple[str, list[str]]:
    """The template for Ollama, or "" if there is none, and the kinds of conversation for which it is not equal."""
    samples, missing = [*CHATS], []
    if not learn_layout(template, samples):
        return "", []
    has_tools = template.renders_tools or template.renders_calls
    for name, more in {"system messages": WITH_SYSTEM, "tools": WITH_TOOLS * has_tools}.items():
        if learn_layout(template, [*samples, *more]):
            samples += more
        else:
            missing.append(name)
    if not learn_layout(template, CHATS, padding=" "):
        missing.append("spaces around a message, which Ollama does not trim")
    reasoning: Reasoning = "never"
    if reasons := "</think>" in str(template.tokenizer.chat_template):
        more = (*WITH_REASONING, *WITH_BOTH * (has_tools and "tools" not in missing))
        if fitting := [each for each in get_args(Reasoning) if learn_layout(template, [*samples, *more], each)]:
            samples, reasoning = [*samples, *more], fitting[0]
        else:
            missing.append("the reasoning of earlier turns")
    layout = learn_layout(template, samples, reasoning) or {}
    if adds_bos:
        bos, openings = template.tokenizer.bos_token or "", [pair for pair in layout if pair[0] == "start"]
        if not all(layout[pair].startswith(bos) for pair in openings):
            return "", []  # Ollama would put a start token in front, which training did not.
        layout |= {pair: layout[pair].removeprefix(bos) for pair in openings}

    parts = {kind: _before(kind, layout) for kind in {"system", "tool", *(kind for _, kind in layout)}}
    parts |= {"definitions": "", "calls": "", "thinking": _THINKING * reasons, "object": _fill(_OBJECT, entry=_ENTRY)}
    if "reasoning" in parts:
        shown = "true" if reasoning == "always" else "(gt $i $question)"
        parts["thinking"] += _fill(_SHOWN_REASONING, shown=shown, **parts)
    if "call" not in parts:  # Ollama then refuses a request with tools.
        return _fill(_MESSAGES, **parts), missing
    tag = re.split(r"\{|\n", layout["user", "call"].removeprefix(layout["user", "end"]).strip())[0] or "{"
    parts |= {"definitions": _fill(_DEFINITIONS, tag=f"{tag} ", **parts), "calls": _fill(_CALLS, **parts)}
    return _fill(_MESSAGES + _JSON, **parts), missing


def _fill(text: str, /, **parts: str) -> str:
    return re.sub(r"@(\w+)", lambda match: parts[match[1]], text)


def _before(kind: str, layout: Layout) -> str:
    """Writes the text between the last piece and one of `kind`. The commonest also serves for pairs no sample had."""
    texts = {last: text for (last, following), text in layout.items() if following == kind}
    if not texts:
        return f'{{{{ template "the chat template has no place for a {kind} message" . }}}}'  # This fails the request.
    usual = Counter(text for last, text in texts.items() if last != "start").most_common(1) or [(texts["start"], 1)]
    lines = [f"$text := {_literal(usual[0][0])}"]
    lines += [
        f'if eq $last "{last}" }}}}{{{{ $text = {_literal(text)} }}}}{{{{ end'
        for last, text in texts.items()
        if text != usual[0][0]
    ]
    return "".join(f"\n    {{{{- {line} }}}}" for line in [*lines, f'$text }}}}{{{{ $last = "{kind}"'])


def _literal(text: str) -> str:
    """A Go string. A Modelfile loses any character that is not printable."""
    return "".join(
        char if char.isprintable() else f"\\U{ord(char):08x}" for char in json.dumps(text, ensure_ascii=False)
    )
