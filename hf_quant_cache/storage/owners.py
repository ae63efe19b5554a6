"""Which sequences each layer of a cache belongs to. Layers of one kind share theirs while they keep in step."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..ops import Store
from ..ops.dispatch import check_states
from . import making_room
from .budget import Budget, Demand, Holding, entries_for
from .fixed import FixedSequences
from .joining import joined
from .policy import Policy
from .sequences import Sequences
from .step import SHORT_STEP


class Owners:
    """No layer needs to be first or last. Those that miss a step, or are changed alone, get sequences of their own."""

    is_in_call = False  # Whether a model is running.
    defers_writes = False  # Only a running model attends at once, and leaves its states alone until then.
    can_undo = has_edits = False
    acts_for_all = False  # Whether the cache is changing all layers, which then leave their keys to it.
    padding: Sequence[int] | Tensor | None = None  # Where it ends in the call that is running.

    def __init__(self, offloads: bool = False, budget: Budget | None = None) -> None:
        self.of: dict[int, Sequences] = {}  # By layer.
        self.offloads, self.budget = offloads, budget
        self.is_in_call, self.defers_writes, self.padding = False, False, None
        self.recording: set[int] = set()  # The layers that keep their past for a later crop.

    def __getstate__(self) -> dict[str, Any]:
        return {"of": self.of, "offloads": self.offloads, "recording": self.recording, "budget": self.budget}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, is_in_call=False, defers_writes=False, padding=None)

    def all(self) -> list[Sequences]:
        found: list[Sequences] = []
        for sequences in self.of.values():
            if not found or (sequences is not found[-1] and not any(sequences is other for other in found)):
                found.append(sequences)
        return found

    def step_for(
        self, layer: int, policy: Policy, new_store: Callable[[], Store], keys: Tensor, values: Tensor, in_graph: bool
    ) -> Sequences:
        """The layer's sequences, with a step for these states that it has yet to run."""
        sequences, tokens = self.of.get(layer), keys.shape[2] if keys.ndim == 4 else 0
        if sequences is not None and not in_graph:
            sequences.catch_up()
            if not sequences.length_of(layer) and not _stays_when_empty(sequences, layer, keys):
                self.leave(layer)
                sequences = None
        if sequences is None:
            return self._join(layer, policy, new_store(), keys, values, in_graph)
        check_states(sequences.pool.stores[layer], sequences.batch, keys, values)
        step = sequences.step
        if step is not None and layer in sequences.waiting and (step.tokens, sequences.device) == (tokens, keys.device):
            return sequences
        if not in_graph:
            policy.check_room(sequences.length_of(layer) + tokens)
        self._part(sequences)
        sequences = self.of[layer]
        if sequences.device != keys.device:  # A loaded cache follows its model.
            sequences = self._replace(sequences, joined([sequences], sequences.layers, keys.device))
        if policy.limit is not None and not isinstance(sequences, FixedSequences):
            if self.budget is not None:
                missing = sequences.batch * policy.fixed_pages - sequences.pool.pages_in_use()
                making_room.for_demand(
                    self.budget, Demand({sequences.pool: missing}, entries=entries_for(sequences.batch, policy.limit))
                )
            sequences = self._replace(sequences, FixedSequences.copy_of(sequences))
        self._begin(sequences, tokens, in_graph)
        return sequences

    def end_call(self) -> None:
        self.is_in_call, self.defers_writes, self.padding = False, False, None
        if self.budget is not None and self.budget.expected:
            self.budget.expected = {}
        for sequences in self.all():
            if sequences.pending:
                sequences.flush()
            if not sequences.waiting:
                sequences.close()

    def is_amid_a_graph(self) -> bool:
        return any(getattr(sequences, "is_step_in_graph", False) for sequences in self.all())

    def take_back_graph(self) -> bool:
        """After an interrupt between two graphs of one step. Returns whether that could be done."""
        fixed = [each for each in self.all() if isinstance(each, FixedSequences) and each.is_step_in_graph]
        self.is_in_call, self.padding = False, None
        return sum(not sequences.take_back_graph() for sequences in fixed) == 0

    def settle(self) -> list[Sequences]:
        """Finish what is under way, so that all layers of each owner hold the same tokens."""
        for sequences in self.all():
            sequences.catch_up()
            self._part(sequences)
        return self.all()

    def apart(self, layer: int) -> Sequences:
        """Sequences for this layer alone."""
        sequences = self.of[layer]
        sequences.catch_up()
        if len(sequences.layers) > 1 or sequences.waiting:
            self._split(sequences, [layer])
        return self.of[layer]

    def adopt(self, sequences: Sequences) -> None:
        """In place of what their layers held."""
        for layer in sequences.layers:
            self.leave(layer)
            self.of[layer] = sequences
        self._count_in(sequences)

    def leave(self, layer: int) -> None:
        if (sequences := self.of.get(layer)) is None:
            return
        if getattr(sequences, "was_captured", False) and sequences.length:
            raise ValueError("A CUDA graph holds this cache's addresses, so its layers can only change together.")
        del self.of[layer]
        sequences.drop_layer(layer)
        if not sequences.layers:
            sequences.release()

    def reset(self) -> None:
        """Sequences of fixed size keep their memory."""
        for sequences in self.all():
            if isinstance(sequences, FixedSequences):
                sequences.empty()
                sequences.recorded_from = sequences.recorded_from and 0
            else:
                sequences.release()
        self.of = {layer: sequences for layer, sequences in self.of.items() if isinstance(sequences, FixedSequences)}
        self.is_in_call &= self.can_undo
        if self.budget is not None and not self.of:
            self.budget.start_anew()

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Each must have the same layers, in the same formats."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for part in parts:
            part.settle()
        for layer in parts[0].of:
            groups.setdefault(tuple(id(part.of[layer]) for part in parts), []).append(layer)
        result = cls(parts[0].offloads, parts[0].budget)
        result.recording = set(parts[0].recording)
        if result.budget is not None:
            sources_by_group = [[part.of[layers[0]] for part in parts] for layers in groups.values()]
            shared = [
                (each[0], source)
                for each in sources_by_group
                for source in each
                if source.pool is each[0].pool and source.policy.limit is None
            ]
            rows = Counter[Sequences]()
            for first, source in shared:
                rows[first] += source.batch
            copies = [source for each in sources_by_group for source in each if (each[0], source) not in shared]
            is_one_length = all(len({source.length for source in each}) == 1 for each in sources_by_group)
            making_room.for_rows(result.budget, rows, copies, may_evict=is_one_length)
        for layers in groups.values():
            sources = [part.of[layers[0]] for part in parts]
            # A pool's pages have all its layers, so some of them cannot take others' pages in.
            is_whole = all(source.pool is sources[0].pool for source in sources) or len(layers) == len(
                sources[0].pool.stores
            )
            sequences = joined(sources, layers, None if is_whole else sources[0].device)
            result.adopt(FixedSequences.copy_of(sequences) if isinstance(sources[0], FixedSequences) else sequences)
        return result

    def _join(
        self, layer: int, policy: Policy, store: Store, keys: Tensor, values: Tensor, in_graph: bool
    ) -> Sequences:
        """A layer's first step, which others of its kind may have begun."""
        batch, _, tokens, _ = keys.shape
        repeats = None if policy.limit is not None else _repeats(keys, values, self.padding)
        for sequences in self.all():
            step, kind = sequences.step, (sequences.policy, sequences.batch, sequences.device, sequences.repeats)
            if (
                step is not None
                and step.is_first
                and step.tokens == tokens
                and kind == (policy, batch, keys.device, repeats)
            ):
                sequences.add_layer(layer, self._within_budget(layer, store, sequences, tokens))
                sequences.waiting.add(layer)
                break
        else:
            policy.check_room(tokens)
            sequences = (Sequences if policy.limit is None else FixedSequences)(policy, [0] * batch, keys.device)
            sequences.repeats, sequences.recorded_from = repeats, 0 if layer in self.recording else None
            sequences.add_layer(layer, self._within_budget(layer, store, sequences, tokens))
            sequences.join(self.budget)
            try:
                self._begin(sequences, tokens, in_graph)
            except BaseException:
                sequences.release()
                raise
        self.of[layer] = sequences
        return sequences

    def _begin(self, sequences: Sequences, tokens: int, in_graph: bool) -> None:
        if (
            self.padding is not None
            and len(self.padding) == sequences.batch
            and not sequences.policy.is_cross_attention
        ):
            sequences.skip_padding(self.padding)
        if self.budget is None or in_graph or not sequences.needs_pages(tokens):
            return sequences.begin(tokens, self.can_undo, in_graph)
        kind = sequences.length, sequences.policy.is_cross_attention  # The others that will take this step.
        alike = {sequences, *(each for each in self.all() if (each.length, each.policy.is_cross_attention) == kind)}
        with self.budget.lock:  # Inside a model's call the mask is made already, so no token may go.
            making_room.for_step(self.budget, list(alike), tokens, may_evict=not self.is_in_call)
            sequences.begin(tokens, self.can_undo)

    def _within_budget(self, layer: int, store: Store, sequences: Sequences, tokens: int) -> Store:
        """The store of a layer that is about to take its first step with these sequences."""
        if (budget := self.budget) is None:
            return store
        if torch.compiler.is_compiling():
            raise ValueError("Under `max_cache_memory`, the first step on a cache of fixed size cannot be compiled.")
        key, pool = (layer, sequences.policy.is_cross_attention), sequences.pool
        with budget.lock:
            budget.expected.pop(key, None)
            if sequences.policy.limit is not None:
                pages = pool.capacity
            else:
                pages = pool.pages_in_use() if sequences.length else sequences.pages_wanted(tokens)
            holding = Holding(key, store.layout, pages, sequences.batch)
            making_room.for_demand(
                budget, Demand(layers=[holding], entries=entries_for(sequences.batch, tokens)), tokens
            )
            return budget.store_for(key, store)

    def _count_in(self, sequences: Sequences) -> None:
        """Their pool was made with spare pages, which the budget may not have."""
        if self.budget is not None and not torch.compiler.is_compiling():
            sequences.join(self.budget)
            with self.budget.lock:
                self.budget.make_room(Demand())

    def _part(self, sequences: Sequences) -> None:
        """End the step. The layers that have not run it go on from where they are."""
        if sequences.waiting:
            self._split(sequences, sorted(sequences.waiting))
        sequences.close()

    def _split(self, sequences: Sequences, layers: list[int]) -> None:
        sequences.flush()
        self.adopt(joined([sequences], layers, sequences.device))

    def _replace(self, old: Sequences, new: Sequences) -> Sequences:
        if not torch.compiler.is_compiling():
            old.release()
        for layer in new.layers:
            self.of[layer] = new
        self._count_in(new)
        return new


def _stays_when_empty(sequences: Sequences, layer: int, keys: Tensor) -> bool:
    kind = sequences.batch, sequences.device, sequences.pool.stores[layer].layout.dtype
    return isinstance(sequences, FixedSequences) and kind == (keys.shape[0], keys.device, keys.dtype)


def _repeats(keys: Tensor, values: Tensor, padding: Sequence[int] | Tensor | None) -> list[bool] | None:
    """Which rows equal the one before, as those that `generate` makes for beams do. They will share one copy."""
    if len(keys) < 2 or keys.shape[2] <= SHORT_STEP:
        return None
    repeats = [False, *(keys[1:, :, -1] == keys[:-1, :, -1]).flatten(1).all(1).tolist()]
    for row in range(1, len(keys)):
        is_padded_alike = padding is None or len(padding) != len(keys) or padding[row] == padding[row - 1]
        is_same = (
            repeats[row] and is_padded_alike and all(torch.equal(side[row], side[row - 1]) for side in (keys, values))
        )
        repeats[row] = bool(is_same)
    return repeats if any(repeats) else None
