"""The parameters that a request may have, and OpenAI's form for errors. Any other parameter is refused by name."""

import json
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from libs.arguments import suggest
from libs.errors import UserError

MAX_CHOICES = 1024
"""The most answers that one request may ask for: its prompts times `n`."""

# Clients send these by default. Each is accepted only with the value that changes nothing.
_NEUTRAL = {
    **{"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0, "logit_bias": {}},
    **{"best_of": 1, "suffix": "", "response_format": {"type": "text"}, "store": False},
    **{"service_tier": "auto", "modalities": ["text"]},
}
# The client's own labels, and its hints for OpenAI's cache. They change no answer at OpenAI either.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention")

_TopCount = Annotated[int, Field(ge=0, le=20)]


class ApiError(UserError):
    """A request that is refused. `status` is the HTTP status, and `param` the parameter at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, text: bytes) -> Self:
        """A null counts as a parameter that was left out."""
        try:
            given = pydantic.TypeAdapter(dict[str, Any]).validate_json(text)
            given = {name: value for name, value in given.items() if value is not None and name not in _LABELS}
            for name, neutral in _NEUTRAL.items():
                if given.pop(name, neutral) != neutral:
                    raise ApiError(f"{name} is not supported. Leave it out, or send {json.dumps(neutral)}.", name)
            return cls(**given)
        except pydantic.ValidationError as error:
            fault = error.errors(include_input=False)[0]
            if not fault["loc"]:
                raise ApiError(f"The body must be a JSON object. {fault['msg']}.") from None
            name = str(fault["loc"][0])[:100]
            if fault["type"] == "extra_forbidden" and name not in cls.model_fields:
                raise ApiError(f"{name} is not supported.{suggest(name, cls.model_fields)}", name) from None
            raise ApiError(f"{name}: {fault['msg']}.", name) from None


class _StreamOptions(Body):
    include_usage: bool = False


class _Generating(Body):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=64)] = []
    stop_token_ids: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(max_length=64)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionBody(_Generating):
    prompt: Annotated[list[Annotated[list[int], Field(fail_fast=True)] | str], Field(min_length=1, fail_fast=True)]
    max_tokens: pydantic.NonNegativeInt = 16
    logprobs: _TopCount | None = None
    echo: bool = False

    @pydantic.field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        return prompt if isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int)) else [prompt]


class ChatBody(_Generating):
    messages: Annotated[list[Any], Field(min_length=1, max_length=4096)]
    tools: Annotated[list[Any], Field(max_length=1024)] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    """If false, only the first of an answer's calls is sent, as in vLLM."""
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}
