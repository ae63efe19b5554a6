"""What becomes of a layer's sequences between its steps: crops, selections, forks and moves."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from .. import ops
from .._compat import CROP_TAKES_ABSOLUTE_LENGTH
from ..formats import Scheme
from ..storage import PAGE_TOKENS, FixedSequences, Sequences, window_start
from .history import Ledger
from .latents import Widths
from .loans import Loan
from .sharding import for_own_heads

_HOST = torch.device("cpu")


class StoredLayer(CacheLayerMixin):
    """With a `window` it forgets old tokens. With a `max_cache_len` it takes all its pages at once."""

    is_croppable = True
    keep_from: int | None = None  # While the past is recorded, the first position that must be kept.

    def __init__(
        self,
        schemes: Callable[[], tuple[Scheme, Scheme]],
        window: int | None,
        max_cache_len: int | None,
        fused: bool,
        offloading: bool,
    ) -> None:
        # The parent's constructor only assigns `keys` and `values`, which are computed here.
        self.schemes = schemes  # Asked for late: a layer that borrows another's keys has no scales.
        self.window, self.max_cache_len, self.fused, self._offloading = window, max_cache_len, fused, offloading
        self.is_compileable = self.supports_early_init = max_cache_len is not None
        self.is_sliding = window is not None
        if window is not None:
            self.sliding_window = window
        self.is_cross_attention = False
        self.latent_widths: Widths | None = None  # Set if the states are folded into several heads.
        self.ledger = Ledger()
        self.sequences: Sequences | None = None
        self.gradient_source: Tensor | None = None  # Set once states that need a gradient have been stored.
        self._device = _HOST  # Where it computes, also while offloaded.
        self._padding: Sequence[int] | Tensor | None = None  # For the sequences of the first step.
        self._assigned: dict[int, Tensor] = {}  # Keys (0) or values (1) that wait for the other side.
        self._loans: dict[int, Loan] = {}  # What `keys` and `values` have returned since the last change.

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return self.__dict__ | {"_loans": {}}

    @property
    def is_initialized(self) -> bool:
        return self.sequences is not None

    @is_initialized.setter
    def is_initialized(self, claim: bool) -> None:
        """Those who assign keys and values set this too."""
        if not claim:
            self.reset()

    @property
    def is_in_graph(self) -> bool:
        return is_in_graph(self._device)

    @property
    def host_length(self) -> int:
        """As the host last knew it: graphs may have gone further."""
        return 0 if self.sequences is None else self.sequences.length

    def length(self) -> int:
        """On the host, which may have to wait for the device."""
        self._settle()
        if isinstance(self.sequences, FixedSequences):
            self.sequences.catch_up()
            if self.sequences.length > self.sequences.limit:
                raise ValueError(
                    f"A compiled or captured step ran past max_cache_len={self.max_cache_len}, so its output was "
                    "wrong. Call `reset()`, or use a larger cache."
                )
        return self.host_length

    @property
    def backend(self) -> str | None:
        return None if self.sequences is None else self.sequences.store.backend

    def bytes_allocated_and_used(self) -> tuple[int, int]:
        self.length()
        if (sequences := self.sequences) is None:
            return 0, 0
        with sequences.locked():
            allocated = sum(tensor.untyped_storage().nbytes() for tensor in sequences.tensors())
            return allocated, sequences.used_bytes(self._held_from(sequences))

    # Sequences come and go.

    def new_sequences(self, keys: Tensor, values: Tensor) -> Sequences:
        """Empty ones, for states like these."""
        heads = keys.shape[1] if keys.ndim == 4 else 1
        key_scheme, value_scheme = (for_own_heads(scheme, heads) for scheme in self.schemes())
        store = ops.allocate((key_scheme, value_scheme), keys, values, 0, PAGE_TOKENS, centred=True)
        sequences = Sequences(store, keys.shape[0], self.window)
        if self._padding is not None and len(self._padding) == sequences.batch:
            sequences.skip_padding(self._padding)
        return sequences

    def adopt(self, sequences: Sequences) -> None:
        """Hold these in place of the history. A fixed layer takes its full size only at its next step."""
        self.check_room(sequences.length)
        old = self.sequences
        if isinstance(old, FixedSequences) and old.is_like(sequences):
            old.copy_from(sequences)  # A captured graph holds its addresses.
        else:
            self.sequences = sequences
        self._device = sequences.store.pages.device
        self._record_anew()
        if not torch.compiler.is_compiling():
            self.ledger.note_change()
            if self._offloading:
                self.offload()

    def check_room(self, length: int) -> None:
        if self.max_cache_len is not None and length > self.max_cache_len:
            raise ValueError(
                f"The cache is full: {length} tokens do not fit max_cache_len={self.max_cache_len}. "
                "Raise it, or leave it out to let the cache grow."
            )

    def reset(self) -> None:
        self._assigned, self.gradient_source, self._padding, self.latent_widths = {}, None, None, None
        self.close_loans()
        self.ledger.commit()
        self.ledger.note_change()
        if isinstance(self.sequences, FixedSequences):
            self.sequences.crop(0)
        else:
            self.sequences = None
        self._record_anew()

    def fork(self) -> Self:
        self.length()
        self.ledger.repeatable = None
        ledger = Ledger()  # The fork counts its own calls.
        sequences = self.sequences and self.sequences.fork()
        shared = {id(self.ledger): ledger, id(self.sequences): sequences, id(self.schemes): self.schemes}
        twin = copy.deepcopy(self, shared)
        twin._prepare_for_graphs()
        return twin

    # Windows and crops.

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    @property
    def record_past(self) -> bool:
        return self.keep_from is not None

    @record_past.setter
    def record_past(self, records: bool) -> None:
        if records != self.record_past:
            self.keep_from = window_start(self.host_length, self.window) if records else None

    def _record_anew(self) -> None:
        if self.keep_from is not None:
            self.keep_from = window_start(self.host_length, self.window)

    def can_crop_to(self, length: int) -> bool:
        return self.sequences is None or window_start(length, self.window) >= self.sequences.oldest

    def length_after_crop(self, tokens: int) -> int:
        length = self.length()
        if tokens > 0 and not CROP_TAKES_ABSOLUTE_LENGTH:
            raise ValueError(f"`crop` takes the number of tokens to remove as a negative integer, got {tokens}.")
        cropped = min(tokens, length) if tokens > 0 else max(length + tokens, 0)
        if not self.can_crop_to(cropped):
            raise ValueError(
                f"Cannot crop to {cropped} tokens: the tokens before them have left the sliding window. "
                "Call `activate_past_recording()` before the steps that you may take back."
            )
        return cropped

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the newest `-tokens_to_remove` tokens, and what a sliding layer recorded."""
        if tokens_to_remove and self.sequences is not None:
            length = self.length_after_crop(int(tokens_to_remove))
            with self._changing() as sequences:
                sequences.crop(length)
        self._record_anew()

    # The batch.

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.select_sequences(lambda rows: rows[beam_idx.cpu()])

    def batch_select_indices(self, indices: Tensor) -> None:
        self.select_sequences(lambda rows: rows[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.select_sequences(lambda rows: rows.repeat_interleave(repeats))

    def select_sequences(self, choose: Callable[[Tensor], Tensor]) -> None:
        self.length()
        if self.sequences is None:
            return
        batch = self.sequences.batch
        try:  # On the host: a bad index on a GPU would end the process.
            rows = choose(torch.arange(batch, device="cpu")).reshape(-1).tolist()
        except (IndexError, RuntimeError) as error:
            raise ValueError(f"Cannot select these sequences from a batch of {batch}: {error}") from error
        with self._changing() as sequences:
            sequences.select(rows)

    # Devices.

    def offload(self) -> None:
        self.ledger.commit()
        self.ledger.repeatable = None
        if self.sequences is not None and self.max_cache_len is None:
            with self.sequences.locked():
                self.sequences.move(_HOST, keep_backend=True)

    def prefetch(self) -> None:
        if self.sequences is not None:
            with self.sequences.locked():
                self.sequences.move(self._device)

    @contextmanager
    def held(self) -> Iterator[tuple[Sequences, int]]:
        """The sequences on their device, and the first of the tokens that `DynamicCache`'s layer would hold."""
        if not torch.compiler.is_compiling():
            self.length()
        assert self.sequences is not None
        with self.sequences.locked():
            self.sequences.move(self._device)
            yield self.sequences, self._held_from(self.sequences)
        if self._offloading:
            self.offload()

    @contextmanager
    def _changing(self) -> Iterator[Sequences]:
        self._settle()
        assert self.sequences is not None
        self.close_loans()
        self.ledger.note_change()
        with self.sequences.locked():
            yield self.sequences
        self._prepare_for_graphs()

    def _held_from(self, sequences: Sequences) -> int:
        if self.keep_from is not None and self.max_cache_len is None:
            return max(self.keep_from, sequences.oldest)
        return window_start(sequences.length, self.window)

    def _take_capacity(self) -> None:
        if self.max_cache_len is not None and self.sequences and not isinstance(self.sequences, FixedSequences):
            self.sequences = FixedSequences(self.sequences, self.max_cache_len)
            self._prepare_for_graphs()

    def _prepare_for_graphs(self) -> None:
        """Give compiled steps counters on the device, and tell CUDA graphs that they need not copy their inputs."""
        if self.sequences is None or self._offloading or not (self.is_compileable or self.is_cross_attention):
            return
        calls = self.ledger.device_calls
        with torch.inference_mode(False):  # The cache may be used outside of it later.
            calls = (torch.zeros(2, dtype=torch.int64) if calls is None else calls).to(self._device)
        self.ledger.device_calls = calls
        if not torch.compiler.is_compiling():
            for tensor in (*self.sequences.tensors(), calls):
                torch._dynamo.mark_static_address(tensor)

    def close_loans(self) -> None:
        """As with a `DynamicCache`, what was read before a change is a plain copy after it."""
        self._loans = {}

    def _settle(self) -> None:
        """Store what is waiting."""
        if self.ledger.pending is not None:
            self.ledger.commit()


def is_in_graph(device: torch.device) -> bool:
    return torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
