"""What passes between the command, the API process and the model's process."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...config import CompressedTensorsQuantizedCacheConfig as Config
from ..fp8_linears import LinearOptions


@dataclass(frozen=True)
class CacheOptions:
    """The command's flags for the model's process."""

    settings: Config | dict[str, Any]
    budget: dict[str, Any]  # Arguments of `CompressedTensorsCache`.
    prompt_memory: int
    prompt_folder: Path | None
    prompt_disk: int
    linears: LinearOptions


@dataclass(frozen=True)
class ApiOptions:
    name: str | None  # Of the model, to clients.
    max_request_bytes: int
    keys: tuple[str, ...] = field(repr=False)


class Order(NamedTuple):
    """A request, but for its prompt."""

    settings: dict[str, Any]  # Those of a `GenerationConfig`, and `seed`, `logit_bias` and the penalties.
    choices: int = 1
    top_logprobs: int | None = None  # None for no log-probabilities at all.
    user: bytes = b""  # A digest. Prompts are reused only among requests with the same.


class Token(NamedTuple):
    choice: int
    id: int
    finish_reason: str | None
    logprobs: list[tuple[int, float]]  # By token: its own first, and then the most likely ones.
    cached_tokens: int  # Of the prompt. Each token says so, since a stop string may make it the last.


class Measures(NamedTuple):
    cache_bytes: int
    store_memory_bytes: int
    store_disk_bytes: int
    prompt_tokens: int
    reused_tokens: int
    generated_tokens: int
    fused_calls: int
    dequantized_calls: int


class Refusal(ValueError):
    """A request's own fault, with the fields of OpenAI's errors."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


def too_long(message: str) -> Refusal:
    return Refusal(message, code="context_length_exceeded")


def unsupported(param: str, cause: str, code: str = "unsupported_value") -> Refusal:
    return Refusal(f"This server cannot honour that `{param}`: {cause}.", param, code)
