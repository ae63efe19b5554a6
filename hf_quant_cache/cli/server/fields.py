"""The fields of a request that shape its answer. Each is honoured, or refused by name."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, Json, ValidationError
from transformers import GenerationConfig

from ...integration.batching import PENALTIES, checked_settings

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
# Neither a request nor a checkpoint chooses these. They leave the answer as it is.
SERVERS_SETTINGS = (
    *("cache_implementation", "cache_config", "max_cache_len", "use_cache"),
    *("return_dict_in_generate", "num_return_sequences", "transformers_version", "_from_model_config"),
)

_Limit = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class _Fields(BaseModel, allow_inf_nan=False):
    """Those of all three endpoints. The server has refused the ones that an endpoint lacks."""

    max_completion_tokens: _Limit | None = None
    max_output_tokens: _Limit | None = None
    max_tokens: _Limit | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] | None = None
    generation_config: Json[dict[str, Any]] | None = None
    # Not built, so only the values that ask for nothing.
    n: Literal[1] | None = None
    best_of: Literal[1] | None = None
    echo: Literal[False] | None = None
    logprobs: Literal[False, 0] | None = None
    top_logprobs: Literal[0] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None


READ = set(_Fields.model_fields)


def settings_of(body: dict[str, Any], defaults: GenerationConfig) -> dict[str, Any]:
    """Those of a `GenerationConfig`, and `seed`, `logit_bias` and the penalties. `stop_strings` is always a list."""
    fields = _read(body)
    given = (fields.generation_config or {}).items()
    settings = {name: value for name, value in given if value is not None and name not in SERVERS_SETTINGS}
    # They get the checks of the fields that mean the same.
    same = {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
    inner = _read({"stop": defaults.stop_strings} | {same.get(name, name): value for name, value in settings.items()})
    asked = fields.model_dump(include={"temperature", "top_p", "seed", *PENALTIES}, exclude_none=True)
    if asked.get("temperature"):
        asked["do_sample"] = True
    limit = fields.max_completion_tokens or fields.max_output_tokens or fields.max_tokens or inner.max_tokens
    stop = inner.stop if fields.stop is None else fields.stop
    stops = list(filter(None, [stop] if isinstance(stop, str) else stop or ()))
    settings = checked_settings(settings | asked | {"max_new_tokens": limit, "stop_strings": stops})
    return settings | {"logit_bias": fields.logit_bias or {}}


def _read(body: dict[str, Any]) -> _Fields:
    try:
        return _Fields.model_validate(body)
    except ValidationError as refusal:
        error = refusal.errors()[-1]
        raise ValueError(f"This server cannot honour that `{error['loc'][0]}`: {error['msg']}.") from refusal
