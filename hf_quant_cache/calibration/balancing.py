"""Shares a dynamic format's bits out among channels and layers, and keeps what helps on held-out tokens."""

import logging
import sys
import warnings
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..evaluation.evaluate import compare
from ..formats import INT1, INT2, INT3, INT4, INT5, INT8, CodeType
from .sensitivity import Costs, measure_costs

MIN_WINDOW = 64  # Most tokens of a shorter one are exact.
_HELD_OUT_EVERY = 4
_MIN_GAIN = 0.1  # A smaller one may be chance.
_MAX_FACTOR = 8.0
_ROUNDS = 8
# For keys and for values: the types to choose from, with their squared errors. A bit divides that by four, but for the
# lowest rung. Scores from keys of 2 bits are so noisy that softmax adds a bias, which gradients do not foresee.
_RUNGS = {code_type: 4.0**-code_type.bits for code_type in (INT2, INT3, INT4, INT5, INT8)}
_LADDERS = (_RUNGS | {INT2: 4 * _RUNGS[INT2]}, {INT1: 1.3 / 4} | _RUNGS)

logger = logging.getLogger(__name__)


def balanced_config(
    model: PreTrainedModel, windows: Iterable[Tensor], code_type: CodeType, length: int, progress: bool
) -> Config:
    packed = pack_windows(windows, length)
    if len(packed) < 2:
        raise ValueError(
            f"Balancing needs at least two windows of {MIN_WINDOW} tokens or more, and the texts give {len(packed)}. "
            "Pass a few thousand tokens."
        )
    held_out = packed[1::_HELD_OUT_EVERY]
    measured = measure_costs(model, [window for i, window in enumerate(packed) if i % _HELD_OUT_EVERY != 1], progress)

    plain = Config.dynamic(code_type.name, model.config)
    candidates = {"uncalibrated": plain, "channels": replace(plain, **_balance(measured, plain))}
    if layer_dtypes := _layer_dtypes(measured, plain, code_type):
        candidates["channels and layers"] = replace(candidates["channels"], layer_dtypes=layer_dtypes)
    kl, tokens = divergences(model, held_out, candidates, length, progress)

    best = "uncalibrated"
    for name in candidates:
        best = name if kl[name] < (1 - _MIN_GAIN) * kl[best] else best
    summary = f"Median KL on {tokens:,} held-out tokens of {code_type.name}: {listed(kl)}. Kept: {best}."
    logger.info(summary)
    if best == "uncalibrated":
        warnings.warn(f"Balancing did not help this model, so the config is the plain one. {summary}", stacklevel=3)
    elif progress:
        print(summary, file=sys.stderr)
    return replace(candidates[best], layer_sensitivity=_sensitivity(measured, len(plain.layers or ())))


def divergences(
    model: PreTrainedModel, windows: list[Tensor], configs: dict[str, Config], length: int, progress: bool
) -> tuple[dict[str, float], int]:
    """The median KL of each, and over how many tokens."""
    shortest = min(map(len, windows))  # Windows of one length share their steps.
    prompt = shortest // (4 if model.config.is_encoder_decoder else 2)
    _, *trials = compare(model, [each[:shortest] for each in windows], configs, length, prompt, None, progress)
    kl = {name: trial.scores.median_kl() for name, trial in zip(configs, trials, strict=True)}
    return kl, trials[0].scores.tokens


def listed(kl: dict[str, float]) -> str:
    return ", ".join(f"{name} {figure:.2e}" for name, figure in kl.items())


def _sensitivity(measured: Costs, layers: int) -> tuple[float, ...]:
    """Each layer's share of the cost of rounding all alike."""
    costs = [
        sum(float(measured[place].mean(2).sum()) for place in ((layer, 0), (layer, 1)) if place in measured)
        for layer in range(layers)
    ]
    return tuple(float(f"{cost / (sum(costs) or 1):.3g}") for cost in costs)


def pack_windows(windows: Iterable[Tensor], length: int) -> list[Tensor]:
    """Short texts share a window, since alone they would never leave the exact tokens."""
    packed: list[Tensor] = []
    for window in windows:
        if packed and len(packed[-1]) < max(length // 2, MIN_WINDOW):
            packed[-1] = torch.cat([packed[-1], window])[:length]
        else:
            packed.append(window)
    return [window for window in packed if len(window) >= max(length // 4, MIN_WINDOW)]


def _factors(costs: Tensor) -> Tensor:
    """`[heads, width]`. A factor shrinks its channel's error and swells all others'. These make the sum least."""
    costs = costs.double() + 1e-4 * costs.double().mean((1, 2), keepdim=True) + 1e-30
    squares = torch.ones_like(costs[..., :1])
    for _ in range(_ROUNDS):  # Halfway to where each channel's row and column cost the same.
        squares = (squares * ((costs @ squares) / (costs.mT @ (1 / squares))).sqrt()).sqrt()
    logarithms = squares[..., 0].log() / 2
    return (logarithms - logarithms.mean(1, keepdim=True)).exp().clamp(1 / _MAX_FACTOR, _MAX_FACTOR)


def _balance(measured: Costs, plain: Config) -> dict[str, Any]:
    layers = range(len(plain.layers or ()))
    return {
        name: tuple(
            _factors(measured[layer, side]).round(decimals=3).tolist() if (layer, side) in measured else ()
            for layer in layers
        )
        for side, name in enumerate(("key_balance", "value_balance"))
    }


def _layer_dtypes(measured: Costs, plain: Config, code_type: CodeType) -> tuple[tuple[int, str], ...]:
    """Layers with the same window share a budget, so that the total is the same at every length."""
    assert plain.layers is not None
    chosen: dict[tuple[int, int], CodeType] = {}
    for window in {plain.layers[layer].window for layer, _ in measured}:
        chosen |= _share_out(
            {place: each for place, each in measured.items() if plain.layers[place[0]].window == window}, code_type
        )
    pairs = {layer: (chosen[layer, 0], chosen[layer, 1]) for layer, _ in measured}
    return tuple(
        (layer, keys.name if keys == values else f"{keys.name}/{values.name}")
        for layer, (keys, values) in pairs.items()
        if (keys, values) != (code_type, code_type)
    )


def _share_out(measured: Costs, code_type: CodeType) -> dict[tuple[int, int], CodeType]:
    """From the fewest bits up, each goes where it saves the most KL."""
    upgrades, chosen, budget = [], {}, 0
    for place, costs in measured.items():
        factors, ladder = _factors(costs), _LADDERS[place[1]]
        cost = float((costs * (factors[:, None] / factors[..., None]) ** 2).mean(2).sum())
        chosen[place] = next(iter(ladder))
        budget += (code_type.bits - chosen[place].bits) * factors.numel()
        for lower, higher in pairwise(ladder):
            bits = (higher.bits - lower.bits) * factors.numel()
            upgrades.append((cost * (ladder[lower] - ladder[higher]) / bits, place, lower, higher, bits))
    for _, place, lower, higher, bits in sorted(upgrades, key=lambda upgrade: (-upgrade[0], upgrade[2].bits)):
        if chosen[place] == lower and bits <= budget:
            chosen[place], budget = higher, budget - bits
    return chosen
