"""Running totals of how a model's predictions compare with the text and with the baseline's."""

import math
from array import array
from typing import Any

import torch
from torch import Tensor

_STRETCHES = 8


class Scores:
    def __init__(self) -> None:
        self._divergences = array("d")  # One per token, in the order of the text.
        self._steps: list[Tensor] = []  # Those of the windows being read, `[batch, tokens]` each.
        self._surprisal = 0.0
        self._agreements = 0

    @property
    def tokens(self) -> int:
        return len(self._divergences)

    def add(self, predicted: Tensor, reference: Tensor, targets: Tensor) -> None:
        """`predicted` and `reference` are log-probabilities `[*targets.shape, vocabulary]`."""
        # Some models rule tokens out with -inf, where 0 * inf would give NaN.
        terms = (reference.exp() * (reference - predicted)).where(reference != -math.inf, 0.0)
        self._steps.append(terms.sum(-1).clamp(min=0))
        self._surprisal -= float(predicted.gather(-1, targets.to(predicted.device)[..., None]).sum())
        self._agreements += int((predicted.argmax(-1) == reference.argmax(-1)).sum())

    def end_windows(self) -> None:
        if self._steps:
            self._divergences.extend(torch.cat(self._steps, dim=1).flatten().tolist())
            self._steps.clear()

    def median_kl(self) -> float:
        """Of the means of a few stretches of the text. In a short one, a single bad passage can decide the mean."""
        stretches = torch.tensor(self._divergences, dtype=torch.float64).tensor_split(min(_STRETCHES, self.tokens))
        return float(torch.stack([stretch.mean() for stretch in stretches]).quantile(0.5))

    def summary(self) -> dict[str, Any]:
        divergences = torch.tensor(self._divergences, dtype=torch.float64)
        return {
            "perplexity": float(torch.tensor(self._surprisal / self.tokens, dtype=torch.float64).exp()),
            "kl": float(divergences.mean()),
            "kl_standard_error": standard_error(divergences),
            "top1_agreement": self._agreements / self.tokens,
        }


def standard_error(series: Tensor) -> float:
    """Of the mean, from the means of √n consecutive batches: neighbouring tokens' errors are not independent."""
    if len(series) < 2:
        return math.nan
    means = torch.stack([batch.mean() for batch in series.tensor_split(max(2, math.isqrt(len(series))))])
    return float(means.std()) / math.sqrt(len(means))
