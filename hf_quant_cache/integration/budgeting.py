"""Tells a budget what a model is about to store, so that a prompt is rounded once, or refused before any work."""

from transformers import PreTrainedModel

from ..cache import CompressedTensorsCache
from ..cache.forecast import outlines
from ..checkpoint.geometry import geometry_of
from ..formats import MODEL_DTYPES
from ..storage import making_room
from ..storage.budget import Holding
from ..storage.making_room import CacheFullError
from .fit import check_can_evict


def expect(
    model: PreTrainedModel,
    cache: CompressedTensorsCache,
    batch: int,
    tokens: int,
    copies: int = 1,
    is_cut: bool = False,
) -> bool:
    """Make room for so many more tokens in each of `batch` sequences, which then get `copies`.

    Returns False if they will have to come in smaller steps, between which tokens are evicted.
    """
    if (budget := cache._owners.budget) is None:
        return True
    if budget.evicts:
        check_can_evict(model, cache)
    cache._apply_edits()
    with budget.lock:
        budget.expected = {}
        budget.start_anew()
        layers = [] if cache._owners.of else _outlines(model, cache)

        def forecast(count: int) -> list[Holding]:
            return [layer.holding(batch, count, copies, is_cut) for layer in layers]

        owners, fits = list(filter(cache._is_text, cache._owners.settle())), True
        try:
            making_room.for_step(budget, owners, tokens, forecast, may_evict=not is_cut)
        except CacheFullError:
            if not (budget.evicts and is_cut):
                raise
            budget.make_room(making_room.Demand(layers=forecast(1)), to_the_floor=True)
            tokens, fits = 1, False
        budget.expected = {holding.key: holding for holding in forecast(tokens)}
    return fits


def keeps_its_format(model: PreTrainedModel, cache: CompressedTensorsCache, tokens: int, copies: int) -> bool:
    """Whether an empty cache can take such a prompt without stepping down."""
    if (budget := cache._owners.budget) is None:
        return True
    fits = expect(model, cache, 1, tokens, copies, is_cut=budget.evicts)
    budget.expected = {}
    return fits and not budget.bits


def tokens_per_step(model: PreTrainedModel, cache: CompressedTensorsCache, batch: int) -> int:
    """While evicting: a quarter of what the budget holds, so that each step still sees much of the past."""
    budget, layers = cache._owners.budget, _outlines(model, cache)
    assert budget is not None
    per_page = sum(Holding((0, False), layer.layout, batch, 0).bytes_in(budget.floor) for layer in layers)
    return max(budget.limit // max(per_page, 1) // 4, 1) * 64


def _outlines(model: PreTrainedModel, cache: CompressedTensorsCache) -> list:
    """Empty where the config does not tell. Layers then step down as they arrive."""
    if (getattr(model, "_tp_size", None) or 1) > 1 or model.dtype not in MODEL_DTYPES:
        return []
    try:
        return outlines(cache.config, geometry_of(model.config).shapes, model.dtype, cache._max_cache_len)
    except (ValueError, AttributeError, TypeError):
        return []
