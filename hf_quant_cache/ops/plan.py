"""Attention in two stages: what all the layers of a step share is worked out once, and each layer only runs it."""

from functools import lru_cache
from typing import Any

from torch import Tensor

from .arguments import Context, Exact, Memo, Pair, Scoring, Store, with_contiguous_rows
from .checks import check_context, check_states, mask_problem, query_problem
from .loading import kernels

Signature = tuple[Any, ...]


class Plan:
    """One step's attention, for all the layers that share its `context`, whose own `exact` is ignored. Eager only.

    The context's tensors must keep their addresses, but may be changed in place.
    """

    __slots__ = ("_latest", "_memos", "context")

    def __init__(self, context: Context) -> None:
        self.context = context
        self._memos: dict[Signature, Memo] = {}
        self._latest: tuple[Any, Any] = None, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.context,)  # A copy has tensors at other addresses, so it plans anew.

    def attend(
        self,
        store: Store,
        exact: Exact | None,
        query: Tensor,
        scoring: Scoring,
        new: Pair | None = None,
        own: Pair | None = None,
        return_lse: bool = False,
    ) -> Any:
        """`ops.attend` on one layer, or the reason why the kernels cannot take this query and scoring.

        Calls with one signature differ only in addresses. Until the context is long, a GPU waits for this function, so
        it calls no helper for the usual tensors. A size in bytes is a third as costly to ask for as a shape, and
        tells enough of a contiguous tensor whose shape follows from the layout.
        """
        layout, pages, _, backend = store
        scale, softcap, sinks, mask, causal_window, is_latent, chosen, qk_scale, v_scale = scoring
        states = rows = None
        if pair := new or own:
            keys, values = pair
            states = (
                type(keys), keys.dtype, keys.device, type(values), values.dtype, values.device,
                keys.nbytes if keys.is_contiguous() else (keys.shape, keys.stride()),
                values.nbytes if values.is_contiguous() else (values.shape, values.stride()),
            )  # fmt: skip
        if exact is not None:
            firsts, recents, marks = exact
            rows = firsts.nbytes, firsts.is_contiguous() or firsts.stride(), recents.nbytes, marks.nbytes
        signature = (
            layout, backend, pages.device, pages.nbytes, pages.is_contiguous() or pages.stride(), rows,
            type(query), query.dtype, query.device, query.shape, query.is_contiguous() or query.stride(),
            states, new is None, own is None, scale, softcap, causal_window, is_latent, return_lse,
            sinks is chosen is qk_scale is v_scale is None or _forms_of(sinks, chosen, qk_scale, v_scale),
            mask is None or (type(mask), mask.dtype, mask.device),
            mask is None or (mask.shape, mask.is_contiguous() or mask.stride()),  # Last: it changes with each step.
        )  # fmt: skip
        latest, memo = self._latest
        if signature != latest:
            if (memo := self._memos.get(signature)) is None:
                return self._attend_anew(signature, store, exact, query, scoring, new, own, return_lse)
            self._latest = signature, memo
        return memo.kernels.attend(store, self.context, exact, query, scoring, new, own, return_lse, memo)

    def _attend_anew(
        self,
        signature: Signature,
        store: Store,
        exact: Exact | None,
        query: Tensor,
        scoring: Scoring,
        new: Pair | None,
        own: Pair | None,
        return_lse: bool,
    ) -> Any:
        context, batch = self.context, self.context.block_table.shape[0]
        check_context(store, context, exact)
        lasting, mask = _lasting(signature[:-1], batch), scoring.mask
        if not lasting:
            if new and own:
                raise ValueError("A step's tokens are either new or its own, not both.")
            if pair := new or own:
                check_states(store, batch, *pair)
            if problem := query_problem(store, batch, query, scoring, own):
                return problem
            lasting["is_plain"] = all(map(_is_plain, (query, scoring.sinks, *(pair or ()))))
        if mask is not None and (problem := mask_problem(query, mask, context.columns)):
            return problem

        if lasting["is_plain"] and _is_plain(mask):
            memo = self._memos[signature] = Memo(kernels(store.backend), lasting)
            self._latest = signature, memo
        else:  # The signature says nothing about copies, so they are planned at every call.
            memo, given = Memo(kernels(store.backend), {}), (query, scoring.sinks, mask, *(new or own or (None, None)))
            plain: list[Any] = [tensor if tensor is None else with_contiguous_rows(tensor) for tensor in given]
            query, sinks, mask, keys, values = plain
            new, own, scoring = new and (keys, values), own and (keys, values), scoring._replace(sinks=sinks, mask=mask)
        return memo.kernels.attend(store, context, exact, query, scoring, new, own, return_lse, memo)


def attend_or_raise(
    store: Store, context: Context, query: Tensor, scoring: Scoring, new: Pair | None, own: Pair | None, lse: bool
) -> Any:
    """A plan for one call."""
    result = Plan(context).attend(store, context.exact, query, scoring, new, own, return_lse=lse)
    if isinstance(result, str):
        raise ValueError(result)
    return result


def _is_plain(tensor: Tensor | None) -> bool:
    return tensor is None or with_contiguous_rows(tensor) is tensor


def _forms_of(*tensors: Tensor | None) -> Signature:
    forms = []
    for tensor in tensors:
        forms.append(tensor is None or (type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride()))
    return tuple(forms)


@lru_cache(maxsize=1024)
def _lasting(signature: Signature, batch: int) -> dict[Any, Any]:
    """`Memo.of_signature`, which is empty until the arguments have passed their checks."""
    return {}
