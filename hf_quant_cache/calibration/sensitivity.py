"""How much rounding the cached keys and values would move a model's predictions.

To second order, a small error `e` in one channel costs a KL divergence of `e ** 2 / 2` times the mean square of that
channel's gradient, where the gradient is of the log-probability of tokens that the model samples itself. After the
rotation, each channel of a token gets an error in proportion to the size of all its channels. Hence a matrix.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import DynamicCache, PreTrainedModel

from ..ops.layout import FIRST_TOKENS, RECENT_TOKENS
from ..storage import PAGE_TOKENS
from ..texts import Feed

_PROBE_TOKENS = 128  # The end of each window, whose predictions read the rest from the cache.
_SAMPLES = 2  # Backward passes for each window.


# By layer, and 0 for keys or 1 for values: `[heads, width, width]`, the sum over the tokens of the squared gradient of
# the row's channel times the square of the column's.
Costs = dict[tuple[int, int], Tensor]


def measure_costs(model: PreTrainedModel, windows: Sequence[Tensor], progress: bool) -> Costs:
    positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
    generator = torch.Generator().manual_seed(0)
    totals: Costs = {}
    for number, window in enumerate(tqdm(windows, desc="Measuring channels", unit=" windows", disable=not progress)):
        # A rotary embedding moves what a channel holds, so the windows are spread over all positions.
        offset = max(positions - len(window), 0) * number // max(len(windows) - 1, 1)
        for place, costs in _measure_window(Feed(model, window[None]), model, offset, generator).items():
            totals[place] = totals.get(place, 0) + costs.cpu() / len(windows)
    if not totals:
        raise ValueError(f"{type(model).__name__} wrote no keys and values to its cache: there is nothing to balance.")
    if not all(total.isfinite().all() for total in totals.values()):
        raise ValueError("The model's states or gradients are not finite. Load it in bfloat16 or float32.")
    return totals


def _measure_window(feed: Feed, model: PreTrainedModel, offset: int, generator: torch.Generator) -> Costs:
    own, length = DynamicCache(config=model.config), feed.tokens.shape[1]
    cache, stop = feed.complete(own), length - min(_PROBE_TOKENS, length // 4)
    feed.logits(cache, slice(0, stop), last_only=True, offset=offset)
    states = {}  # [1, heads, tokens, width] each
    for index, layer in enumerate(own.layers):
        if isinstance(getattr(layer, "keys", None), Tensor) and layer.keys.numel():
            layer.keys, layer.values = (side.detach().clone().requires_grad_() for side in (layer.keys, layer.values))
            states[index, 0], states[index, 1] = layer.keys, layer.values
    if not states:
        return {}
    squares = dict.fromkeys(states, torch.zeros(()))
    # Linear-attention layers overwrite their states in place.
    with torch.enable_grad(), torch.autograd.graph.allow_mutation_on_saved_tensors():
        predictions = feed.logits(cache, slice(stop, None), offset=offset)[0].float().log_softmax(-1)
        for _ in range(_SAMPLES):
            tokens = torch.multinomial(predictions.detach().exp().nan_to_num(1.0).cpu(), 1, generator=generator)
            total = predictions.gather(1, tokens.to(predictions.device)).sum()
            try:
                gradients = torch.autograd.grad(total, list(states.values()), retain_graph=True, materialize_grads=True)
            except RuntimeError as error:
                raise ValueError(
                    f"Balancing needs a backward pass, which this model does not allow: {error}"
                ) from error
            squares = {
                place: squares[place] + gradient[0].float().square()
                for place, gradient in zip(states, gradients, strict=True)
            }
    return {place: _costs(side.detach()[0].float(), squares[place]) for place, side in states.items()}


def _costs(states: Tensor, squares: Tensor) -> Tensor:
    """Both are `[heads, tokens, width]`. Exact tokens do not count, so a window of nothing else costs nothing.

    Gradient and size must be paired token by token: where attention rests, the gradient is huge and the value tiny.
    """
    states, squares = states[:, FIRST_TOKENS:], squares[:, FIRST_TOKENS:-RECENT_TOKENS]
    centred = torch.cat([page - page.mean(1, keepdim=True) for page in states.split(PAGE_TOKENS, 1)], 1)
    rounded = centred.where(centred.norm(dim=2, keepdim=True) < states.norm(dim=2, keepdim=True), states)
    return squares.mT @ rounded[:, :-RECENT_TOKENS].square()
