"""One attention layer of the cache, as transformers meets it. Its tokens belong to the `Sequences` of its kind."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import CacheLayerMixin

from .. import ops
from .._compat import CROP_TAKES_ABSOLUTE_LENGTH
from ..formats import Scheme
from ..ops import Store
from ..ops.arguments import Pair
from ..ops.first_use import is_capturing
from ..storage import PAGE_TOKENS, FixedSequences, Owners, Policy, Sequences, Step
from ..storage.budget import Demand, Holding, entries_for
from ..storage.making_room import for_demand
from ..storage.policy import pages_for
from ..storage.records import holding
from ..storage.sequences import HOST
from ..storage.step import round_trip as rounded
from . import latents
from .edits import Edits
from .history import History, Routes
from .sharding import for_own_heads

_is_compiling = torch.compiler.is_compiling

Choice = Callable[[Tensor], Tensor]  # Picks from the numbers of a batch's rows.


class QuantizedLayer(CacheLayerMixin):
    is_croppable = True
    latent_widths: latents.Widths | None = None  # Set if the states are folded into several heads.
    gradient_source: Tensor | None = None  # Set once states that need a gradient have been stored.
    _edits: Edits | None = None

    def __init__(
        self, index: int, owners: Owners, policy: Policy, schemes: Callable[[], tuple[Scheme, Scheme]], fused: bool
    ) -> None:
        # The parent's constructor only assigns `keys` and `values`, which are computed here.
        self.index, self.owners, self.policy, self.fused, self.routes = index, owners, policy, fused, Routes()
        self.schemes = schemes  # Asked for late: a layer that borrows another's keys has no scales.
        self.is_compileable = self.supports_early_init = policy.limit is not None
        self.is_sliding = policy.window is not None
        if policy.window is not None:
            self.sliding_window = policy.window

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_edits": None}  # The cache has applied them.

    @property
    def sequences(self) -> Sequences | None:
        return self.owners.of.get(self.index)

    # A step.

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, round_trip: bool = False, **kwargs: Any
    ) -> Pair:
        """Store `[batch, heads, tokens, dim]` states and return all that this step attends to.

        A prompt or a long step sees its own tokens as they are, or with `round_trip` quantized and dequantized.
        """
        index, owners = self.index, self.owners
        sequences: Any = owners.of.get(index)
        if _is_compiling():
            if self.policy.limit is None:  # Its length would recompile every step.
                return _update_outside_graph(self, key_states, value_states, round_trip=round_trip)
        # The short way: another layer has planned the step, and this one has taken such states before.
        elif owners.defers_writes and sequences is not None and index in sequences.waiting:
            step, shape, dtype = sequences.step, key_states.shape, key_states.dtype
            kind = shape, value_states.shape, dtype, value_states.dtype, key_states.device
            if sequences.checked.get(index) == kind and shape[2] == step.tokens and self.routes.is_fused:
                sequences.waiting.remove(index)
                sequences.pending[index] = key_states, value_states
                history = History(sequences, index, step, self.routes, sequences.serial)
                sequences.readers.append(ref(history))
                batch, heads, columns = shape[0], shape[1], step.read.columns
                return history.views((batch, heads, columns, shape[3]), (batch, heads, columns, kind[1][3]), dtype)
        if widths := latents.widths_to_fold(key_states, value_states):
            keys, values = self._step(latents.fold(key_states, widths), latents.fold(value_states, widths), round_trip)
            self.latent_widths = widths
            return latents.unfold_pair(keys, values, widths)
        return self._step(key_states, value_states, round_trip)

    def _step(self, keys: Tensor, values: Tensor, round_trip: bool) -> Pair:
        index, owners = self.index, self.owners
        in_graph = self.policy.limit is not None and is_in_graph(keys.device)
        if not in_graph:
            self.apply_edits(is_changing=True)
        if torch.is_autocast_enabled(keys.device.type):  # There, a rotary embedding turns the keys back into float32.
            held = self.sequences and self.sequences.pool.stores[index].layout.dtype
            keys, values = (side.to(held or torch.promote_types(keys.dtype, values.dtype)) for side in (keys, values))
        sequences = owners.step_for(index, self.policy, partial(self.new_store, keys, values), keys, values, in_graph)
        step = sequences.step
        assert step is not None
        sequences.waiting.remove(index)
        history = History(sequences, index, step, self.routes, 0 if in_graph else sequences.serial)
        history.in_graph = in_graph
        if not in_graph:
            if torch.is_grad_enabled() and (keys.requires_grad or values.requires_grad):
                self.gradient_source = torch.empty(0, requires_grad=True)
            history.gradient_source = self.gradient_source
            sequences.readers.append(ref(history))
        if step.is_long:
            # A checkpoint's scheme holds until the layer steps down.
            is_rounded = round_trip and (owners.budget is None or (index, False) not in owners.budget.bits)
            history.own = rounded(self._store_on(keys.device), keys, values) if is_rounded else (keys, values)
            history.before = (None, None) if step.is_first else sequences.copy_before_writing(index)
        is_plain = not (
            step.is_long or in_graph or owners.offloads or self.latent_widths or self.gradient_source is not None
        )
        if is_plain and self.fused and owners.defers_writes and self.routes.is_fused:
            sequences.pending[index] = keys, values
            sequences.checked[index] = keys.shape, values.shape, keys.dtype, values.dtype, keys.device
        else:
            sequences.write(index, keys.detach(), values.detach())
        if self.routes.on_device is None or not (in_graph or self.index in sequences.marked):
            self.prepare_for_graphs()
        if owners.offloads:
            self.offload()
        if in_graph and not (sequences.waiting or step.is_first or owners.is_in_call):
            sequences.close()
        if history.own is not None and step.is_first:
            padding = (0, 0, 0, step.read.columns - step.tokens)
            own_keys, own_values = (pad(side, padding) if padding[3] else side.contiguous() for side in history.own)
            return own_keys, own_values
        if not self.fused:
            return history.plain()
        shape = (*keys.shape[:2], step.read.columns)
        return history.views((*shape, keys.shape[3]), (*shape, values.shape[3]), keys.dtype)

    def new_store(self, keys: Tensor, values: Tensor) -> Store:
        """An empty one, for states like these."""
        heads = keys.shape[1] if keys.ndim == 4 else 1
        key_scheme, value_scheme = (for_own_heads(scheme, heads) for scheme in self.schemes())
        return ops.allocate((key_scheme, value_scheme), keys, values, 0, PAGE_TOKENS, centred=True)

    def _store_on(self, device: torch.device) -> Store:
        store = self.owners.of[self.index].pool.stores[self.index]
        constants = None if store.constants is None else store.constants.to(device)
        return store._replace(pages=store.pages[:0].to(device), constants=constants)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._step(key_states[:, :, :0], value_states[:, :, :0], round_trip=False)

    def prepare_for_graphs(self) -> None:
        """Give compiled steps counters on the device, and tell CUDA graphs that they need not copy their inputs."""
        sequences, calls = self.sequences, self.routes.on_device
        if sequences is None or self.owners.offloads or not (self.is_compileable or self.policy.is_cross_attention):
            return
        with torch.inference_mode(False):  # The cache may be used outside of it later.
            calls = self.routes.on_device = (torch.zeros(2, dtype=torch.int64) if calls is None else calls).to(
                sequences.device
            )
        if not _is_compiling():
            sequences.marked.add(self.index)
            for tensor in (*sequences.tensors([self.index]), calls):
                torch._dynamo.mark_static_address(tensor)

    # Sizes.

    @property
    def is_initialized(self) -> bool:
        return self.index in self.owners.of

    @is_initialized.setter
    def is_initialized(self, claim: bool) -> None:
        """Those who assign keys and values set this too."""
        if not claim:
            self.reset()

    @property
    def is_in_graph(self) -> bool:
        return is_in_graph(HOST if self.sequences is None else self.sequences.device)

    def length(self) -> int:
        """On the host, which may have to wait for the device."""
        self.apply_edits()
        if (sequences := self.sequences) is None:
            return 0
        sequences.catch_up()
        return sequences.length_of(self.index)

    def get_seq_length(self) -> int | Tensor:
        sequences = self.owners.of.get(self.index)
        if isinstance(sequences, FixedSequences) and (is_in_graph(sequences.device) or sequences.has_run_in_graph):
            return sequences.length_on_device(self.index)
        if self._edits is not None and 0 in self._edits.assigned and not self.first_held():
            return self._edits.assigned[0].shape[2]
        return 0 if sequences is None else sequences.length_of(self.index)

    def get_max_length(self) -> int:
        return self.policy.limit or self.policy.window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length: Any = 0 if self.policy.limit else self.get_seq_length()
        return self.policy.mask(length, query_length, self.sequences.evicted if self.sequences else 0)

    def first_held(self) -> int:
        """The position of the first token that a `DynamicCache`'s layer would hold."""
        if (sequences := self.sequences) is None:
            return 0
        if sequences.recorded_from is not None and self.policy.limit is None:
            return max(sequences.recorded_from, sequences.oldest)
        return sequences.first_seen(sequences.length_of(self.index))

    # `keys` and `values` are copies. Assigning or editing them replaces the history.

    keys = property(lambda self: self._lent(0), lambda self, states: self._assign(0, states))
    values = property(lambda self: self._lent(1), lambda self, states: self._assign(1, states))

    def _lent(self, side: int) -> Tensor | None:
        if self.sequences is None and self._edits is None:
            return None
        if _is_compiling() or (self.policy.is_cross_attention and self.fused and self._edits is None):
            return self._read(side, is_lazy=self.policy.is_cross_attention and self.fused)
        return self._open_edits().lend(side, self._read)

    def _read(self, side: int, is_lazy: bool = False) -> Tensor | None:
        if (sequences := self.sequences) is None:
            return None
        if not _is_compiling():
            sequences.catch_up()
            sequences.flush()
        context = sequences.context_between(self.first_held(), sequences.length_of(self.index))
        if not is_lazy:
            with sequences.opened(self.index) as (store, exact):
                states = ops.read(store, context._replace(exact=exact), (side == 0, side == 1))[side]
            return states if self.latent_widths is None else latents.unfold(states, self.latent_widths[side])
        # Only attention reads these, at every step. One step reads both sides, and counts once.
        step, in_graph = Step(0, False, False, context, context, None), _is_compiling()
        history = History(
            sequences, self.index, step, Routes() if side else self.routes, 0 if in_graph else sequences.serial
        )
        history.in_graph, history.gradient_source = in_graph, self.gradient_source
        if not in_graph:
            sequences.readers = [*filter(ref.__call__, sequences.readers), ref(history)]
        layout = sequences.pool.stores[self.index].layout
        shapes = [(sequences.batch, layout.heads, context.columns, each.width) for each in layout.sides]
        return history.views(shapes[0], shapes[1], layout.dtype)[side]

    def _assign(self, side: int, states: Tensor | None) -> None:
        if states is None:
            return self.reset()
        if not isinstance(states, Tensor) or states.ndim != 4:
            raise ValueError("A layer's keys and values must be tensors of shape [batch, heads, tokens, dim].")
        if self._open_edits().assign(side, states):
            self.apply_edits()

    def _open_edits(self) -> Edits:
        if self.sequences is not None:
            self.sequences.checked.pop(self.index, None)  # The short way does not look for edits.
        self._edits = self._edits or Edits()
        self.owners.has_edits = True
        return self._edits

    def apply_edits(self, is_changing: bool = False) -> None:
        """As with a `DynamicCache`, what was read before a change is a plain copy after it."""
        if (edits := self._edits) is None:
            return
        if is_changing:
            self._edits = None
        if not (changed := edits.take()):  # If they do not fit, the history stays as it was.
            return
        old, sides = self.sequences, [changed[side] if side in changed else self._read(side) for side in (0, 1)]
        if sides[0] is None or sides[1] is None:
            raise ValueError("An empty layer needs both its `keys` and its `values` assigned.")
        widths = self.latent_widths or latents.widths_to_fold(sides[0], sides[1])
        keys, values = (latents.fold(side, widths) if widths else side for side in (sides[0], sides[1]))
        store, kept_sides = self.new_store(keys, values), {0, 1} - changed.keys()
        if (budget := self.owners.budget) is not None:
            key, is_alone = (self.index, self.policy.is_cross_attention), old is not None and len(old.pool.tables) < 2
            freed = (old.pool.pages_in_use(), old.batch) if old is not None and is_alone else (0, 0)
            pages, batch = len(keys) * (pages_for(keys.shape[2]) + 1) - freed[0], len(keys) - freed[1]
            for_demand(
                budget,
                Demand(
                    layers=[Holding(key, store.layout, pages, batch)], entries=entries_for(len(keys), keys.shape[2])
                ),
            )
            store = budget.store_for(key, store)
        if old is not None:
            old.flush()
            store = self._store_on(keys.device) if kept_sides else store
        new = holding(
            self.policy, self.index, store, (keys.detach(), values.detach()), old, self.first_held(), kept_sides
        )
        self.owners.adopt(new)
        self.latent_widths = widths
        self.gradient_source = (
            torch.empty(0, requires_grad=True) if keys.requires_grad or values.requires_grad else None
        )
        self.record_anew()
        if self.owners.offloads:
            self.offload()

    # Between steps. A layer that is changed alone leaves the others of its kind.

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    @property
    def record_past(self) -> bool:
        return self.index in self.owners.recording

    @record_past.setter
    def record_past(self, records: bool) -> None:
        if records != self.record_past:
            self.owners.recording ^= {self.index}
            if self.sequences is not None and (not records or self.sequences.recorded_from is None):
                self.record_anew()

    def record_anew(self) -> None:
        if (sequences := self.sequences) is not None:
            is_recorded = not self.owners.recording.isdisjoint(sequences.exact.layers)
            sequences.recorded_from = self.policy.first_seen(sequences.length) if is_recorded else None

    def length_after_crop(self, tokens: int) -> int:
        length = self.length()
        if tokens > 0 and not CROP_TAKES_ABSOLUTE_LENGTH:
            raise ValueError(f"`crop` takes the number of tokens to remove as a negative integer, got {tokens}.")
        cropped = min(tokens, length) if tokens > 0 else max(length + tokens, 0)
        if self.sequences is not None and self.sequences.evicted:
            if 0 < cropped < self.sequences.evicted + PAGE_TOKENS:
                raise ValueError(f"Cannot crop to {cropped} tokens: those before them have been evicted.")
        elif self.sequences is not None and self.policy.first_seen(cropped) < self.sequences.oldest:
            raise ValueError(
                f"Cannot crop to {cropped} tokens: the tokens before them have left the sliding window. "
                "Call `activate_past_recording()` before the steps that you may take back."
            )
        return cropped

    def crop(self, tokens_to_remove: int) -> None:
        """Drop the newest `-tokens_to_remove` tokens, and what a sliding layer recorded."""
        if self._acts_alone():
            if tokens_to_remove:
                length = self.length_after_crop(int(tokens_to_remove))
                self.owners.apart(self.index).crop(length)
            self.record_anew()

    def reset(self) -> None:
        self._edits = self.gradient_source = self.latent_widths = None
        if not self.owners.acts_for_all:
            self.owners.leave(self.index)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.select_sequences(lambda rows: rows[beam_idx.cpu()])

    def batch_select_indices(self, indices: Tensor) -> None:
        self.select_sequences(lambda rows: rows[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.select_sequences(lambda rows: rows.repeat_interleave(repeats))

    def select_sequences(self, choose: Choice) -> None:
        if self._acts_alone():
            rows = chosen_rows(choose, self.owners.of[self.index].batch)
            self.owners.apart(self.index).select(rows)

    def _acts_alone(self) -> bool:
        if self.owners.acts_for_all:
            return False
        self.apply_edits(is_changing=True)
        return self.is_initialized

    def offload(self) -> None:
        if self.sequences is not None and self.policy.limit is None:
            self.sequences.move_layer(self.index, HOST)

    def prefetch(self) -> None:
        if self.sequences is not None:
            self.sequences.move_layer(self.index, self.sequences.device)


_update_outside_graph = torch.compiler.disable(QuantizedLayer.update)


def chosen_rows(choose: Choice, batch: int) -> list[int]:
    try:  # On the host: a bad index on a GPU would end the process.
        return choose(torch.arange(batch, device="cpu")).reshape(-1).tolist()
    except (IndexError, RuntimeError) as error:
        raise ValueError(f"Cannot select these sequences from a batch of {batch}: {error}") from error


def is_in_graph(device: torch.device) -> bool:
    return _is_compiling() or is_capturing(device)
