"""What wrote a history: the model, the tokens and their positions. The hooks around a model's call fill it in."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

# In place of a token's id. Lower numbers are hashes of embeddings.
UNKNOWN = -1  # It came through `update()` alone, so the caller's word is taken for it.
UNMATCHED = -2  # No prompt can say what it was: a virtual token, or one under a mask of the caller's own.
# In place of its position, which may be UNKNOWN too.
PADDING = -2

Identity = dict[str, dict[str, str]]  # See `integration/identity.py`.
WEIGHTS, ADAPTERS, RELEASE = "weights", "adapters", "transformers_version"
MIXED = "several"  # The adapters of a history that went on under others.


@dataclass
class Origin:
    identity: Identity | None = None
    fingerprint: str | None = None  # What files of version 3 have in its place.
    tokens: Tensor | None = None  # int64 [batch, room, 2]: each token's id and position. UNKNOWN past the end.
    length: int = 0  # Of the cache when a step was last recorded on the host.
    media: list[str] = field(default_factory=list)  # A digest for each step that brought images or sound.
    frequencies: int = 0  # Of the rotary embedding; see `integration/cutting.py`. -1 if they changed on the way.
    # What the model keeps of a history in its own modules, each `[batch, ...]`.
    model_states: dict[str, Tensor] = field(default_factory=dict)
    is_document: bool = False  # Whether `--cache-file` wrote it, and so may replace it.

    # These are not saved.
    is_kept: bool = True  # False where nobody will see the cache again, which spares recording anything.
    is_from_file: bool = False  # Until a model has been checked against it.
    has_met_model: bool = False
    stamp: int | None = None  # Of the model, when it was last checked.

    @property
    def has_recurrence(self) -> bool:
        """Whether the model's own states change with every token, and so cannot be cropped."""
        return any(key.startswith("recurrent_states") for key in self.model_states)

    @torch.inference_mode(False)
    def copy(self) -> Self:
        tokens = None if self.tokens is None else self.tokens.clone()
        return replace(self, tokens=tokens, media=list(self.media), model_states=dict(self.model_states))

    def clear(self) -> None:
        tokens = self.tokens
        vars(self).update(vars(Origin(is_kept=self.is_kept)), tokens=tokens)
        self.crop(0)

    def make_room(self, batch: int, room: int, device: torch.device) -> Tensor:
        """A graph may hold the tensor's address, so it moves only if it must."""
        with torch.inference_mode(False):
            if self.tokens is None or len(self.tokens) != batch:
                self.tokens = torch.full((batch, room, 2), UNKNOWN, dtype=torch.int64, device=device)
            elif self.tokens.shape[1] < room:
                self.tokens = pad(self.tokens.to(device), (0, 0, 0, room), value=UNKNOWN)
            elif self.tokens.device != device:
                self.tokens = self.tokens.to(device)
        return self.tokens

    def known(self, length: int) -> Tensor | None:
        """`[batch, length, 2]` for a cache of that length. Eviction leaves no token where it was."""
        if length < self.length:
            self.crop(0)
        if self.tokens is None:
            return None
        return pad(self.tokens, (0, 0, 0, length - self.tokens.shape[1]), value=UNKNOWN)

    def crop(self, length: int) -> None:
        self.length = length
        if self.tokens is not None:
            self.tokens[:, length:] = UNKNOWN

    @torch.inference_mode(False)
    def select(self, choose: Callable[[Tensor], Tensor], batch: int) -> None:
        rows = choose(torch.arange(batch, device="cpu")).reshape(-1)
        if self.tokens is not None and len(self.tokens) == batch:
            chosen = self.tokens[rows.to(self.tokens.device)]
            self.tokens = self.tokens.copy_(chosen) if len(rows) == batch else chosen
        else:
            self.tokens = None
        self.model_states = {name: states[rows.to(states.device)] for name, states in self.model_states.items()}

    def describe(self, length: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Plain data and tensors for a file. An empty cache tells nothing of what it once held."""
        if not length:
            return {}, {}
        tensors = {f"model_states.{name}": states for name, states in self.model_states.items()}
        if (tokens := self.known(length)) is not None:
            tensors |= {"token_ids": tokens[..., 0], "positions": tokens[..., 1]}
        return {name: getattr(self, name) for name in _SAVED}, tensors

    @classmethod
    def from_file(cls, description: dict[str, Any], tensors: dict[str, Tensor], batch: int, length: int) -> Self:
        origin = cls(**{name: description[name] for name in _SAVED if name in description}, is_from_file=True)
        origin.is_document = False  # Whoever saves it again owns that file.
        parts = (origin.identity or {}).values()
        texts = [origin.fingerprint or "", *origin.media, *(digest for part in parts for digest in part.values())]
        if not all(isinstance(text, str) for text in texts) or type(origin.frequencies) is not int:
            raise ValueError("its description of the model is damaged")
        if (ids := tensors.pop("token_ids", None)) is not None:
            positions = tensors.pop("positions", torch.full_like(ids, UNKNOWN))
            if any(part.shape != (batch, length) or part.dtype != torch.int64 for part in (ids, positions)):
                raise ValueError(f"token_ids and positions are not int64 tensors of shape {[batch, length]}")
            origin.tokens, origin.length = torch.stack([ids, positions], 2), length
        if any(states.shape[:1] != (batch,) for states in tensors.values()):
            raise ValueError("the model's own states do not fit its keys")
        origin.model_states = {name.removeprefix("model_states."): states.clone() for name, states in tensors.items()}
        return origin


def differences(one: Identity, other: Identity) -> list[str]:
    """The names of what differs: `WEIGHTS`, `ADAPTERS` or settings."""
    names = set()
    for ours, theirs in ((one[part], other[part]) for part in one.keys() & other.keys()):
        # A release of transformers may add settings or drop them.
        is_one_release = ours.get(RELEASE) == theirs.get(RELEASE)
        compared = ours.keys() | theirs.keys() if is_one_release else ours.keys() & theirs.keys() | {ADAPTERS}
        names |= {name for name in compared - {RELEASE} if ours.get(name) != theirs.get(name)}
    return sorted(names)


_SAVED = ("identity", "fingerprint", "media", "frequencies", "is_document")
