"""The fields of a request. Each is honoured, has no bearing on the answer, or is refused by name."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, Json, ValidationError
from transformers import GenerationConfig

from ...integration.batching import PENALTIES, checked_settings
from .protocol import Order, Refusal, unsupported

MAX_STOPS, MAX_STOP_LENGTH, MAX_CHOICES, MAX_TOP_LOGPROBS = 64, 1024, 128, 20
# Neither a request nor a checkpoint chooses these. They leave the answer as it is.
SERVERS_SETTINGS = (
    *("cache_implementation", "cache_config", "max_cache_len", "use_cache"),
    *("return_dict_in_generate", "num_return_sequences", "transformers_version", "_from_model_config"),
)
WITHOUT_EFFECT = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
# What is not built, with the values that ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "response_format": [{"type": "text"}],
    "text": [{}, {"format": {"type": "text"}}],
    "modalities": [["text"]],
    "include": [[], ["reasoning.encrypted_content"]],
    "truncation": ["disabled"],
    "suffix": [""],
    **{name: [1] for name in ("n", "best_of")},
    **{name: [False] for name in ("echo", "background", "top_logprobs")},
}

_Limit = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
_Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Objects = list[dict[str, Any]]


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class Fields(BaseModel, allow_inf_nan=False):
    """Those of all three endpoints."""

    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_completion_tokens: _Limit | None = None
    max_output_tokens: _Limit | None = None
    max_tokens: _Limit | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] | None = None
    generation_config: Json[dict[str, Any]] | None = None
    cache_salt: str = Field("", repr=False)

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        given = {name: value for name, value in body.items() if value is not None and name not in WITHOUT_EFFECT}
        for name, value in given.items():
            if name not in cls.model_fields and value not in _NEUTRAL.get(name, ()):
                raise unsupported(name[:100], "it is not supported on this endpoint", "unsupported_parameter")
        return cls._validated(given)

    @classmethod
    def _validated(cls, given: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as refusal:
            error = refusal.errors()[-1]
            name = str(error["loc"][0])
            if error["type"] == "missing":
                raise Refusal(f"The request lacks `{name}`.", name, "missing_required_parameter") from None
            raise unsupported(name, error["msg"], "invalid_value") from None

    def order(self, defaults: GenerationConfig, prompt: int, authorization: str) -> tuple[Order, list[str]]:
        """What the model's process is to do, and the stop strings."""
        given = (self.generation_config or {}).items()
        settings = {name: value for name, value in given if value is not None and name not in SERVERS_SETTINGS}
        if isinstance(total := settings.get("max_length"), int):
            settings.setdefault("max_new_tokens", max(total - prompt, 1))
        # They get the checks of the fields that mean the same.
        same = {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
        inner = Fields._validated({"stop": defaults.stop_strings} | {same.get(k, k): v for k, v in settings.items()})
        asked = self.model_dump(include={"temperature", "top_p", "seed", *PENALTIES}, exclude_none=True)
        if asked.get("temperature"):
            asked["do_sample"] = True
        limit = self.max_completion_tokens or self.max_output_tokens or self.max_tokens or inner.max_tokens
        try:
            settings = checked_settings(settings | asked | {"max_new_tokens": limit, "stop_strings": None})
        except ValueError as error:
            raise unsupported("generation_config", str(error).rstrip(".")) from error
        stop = inner.stop if self.stop is None else self.stop
        user = hashlib.sha256(json.dumps([authorization, self.cache_salt]).encode()).digest()
        order = Order(settings | {"logit_bias": self.logit_bias}, getattr(self, "n", 1), self._top_logprobs(), user)
        return order, list(filter(None, [stop] if isinstance(stop, str) else stop or ()))

    def _top_logprobs(self) -> int | None:
        return None


class CompletionFields(Fields):
    prompt: str | tuple[str]
    n: _Choices = 1
    logprobs: bool | _Top = False

    def _top_logprobs(self) -> int | None:
        return None if self.logprobs is False else int(self.logprobs)


class TemplateFields(Fields):
    """Of the endpoints that use the chat template."""

    tools: _Objects = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}


class ChatFields(TemplateFields):
    messages: Annotated[_Objects, Field(min_length=1)]
    n: _Choices = 1
    logprobs: bool = False
    top_logprobs: _Top = 0

    def _top_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise unsupported("top_logprobs", "it needs `logprobs` to be true", "invalid_value")
        return self.top_logprobs if self.logprobs else None


class ResponseFields(TemplateFields):
    input: str | Annotated[_Objects, Field(min_length=1)]
    instructions: str | None = None
