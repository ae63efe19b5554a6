"""Experts that are stored as one tensor."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import product
from .layers import FP8Weights, replace_forward
from .reference import Rounding


class FP8Projections(FP8Weights):
    """One projection of every expert: `weight` is `[experts, out, in]`."""

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        """`rows` are sorted by expert, and `ends` says where those of each end."""
        # One scale for a batch would be shared by unrelated experts.
        rounding = Rounding.UNROUNDED if self.rounding == Rounding.UNROUNDED else Rounding.PER_TOKEN
        return product.multiply_experts(rows, self.codes, self.weight_scale, ends, rounding)


def install(experts: Any, projections: dict[str, FP8Projections]) -> None:
    """Each takes the place and the name of a tensor."""
    for name, projection in projections.items():
        delattr(experts, name)
        experts.add_module(name, projection)
    forward: Any = partial(run_experts, experts)  # Unlike a bound method, it can be pickled.
    forward.__func__ = run_experts  # compressed-tensors' offloading takes it for one.
    replace_forward(experts, forward)


def run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What transformers' own implementations compute. An index past the last expert stands for none."""
    (tokens, top_k), count = top_k_index.shape, len(experts.down_proj.weight_scale)
    chosen, order = top_k_index.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(count, device=chosen.device), right=True, out_int32=True)
    clamped = chosen.clamp(max=count - 1)

    def project(name: str, rows: Tensor) -> Tensor:
        output, bias = getattr(experts, name)(rows, ends), getattr(experts, f"{name}_bias", None)
        return output if bias is None else output + bias[clamped]

    rows = hidden_states[order // top_k]
    rows = (
        experts._apply_gate(project("gate_up_proj", rows))
        if experts.has_gate
        else experts.act_fn(project("up_proj", rows))
    )
    rows = project("down_proj", rows)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, clamped)
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, rows.shape[-1])
    weights = top_k_weights.masked_fill(top_k_index >= count, 0)
    return (rows * weights[..., None]).sum(1).to(hidden_states.dtype)


def is_llama4(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def as_linears(experts: Any, config: Any) -> nn.Module:
    """Llama 4's experts in the form in which transformers loads them from a compressed-tensors checkpoint."""
    from transformers.quantizers.base import SequentialLlama4TextExperts

    with torch.device("meta"):
        sequence = SequentialLlama4TextExperts(config)
    for expert, gate_up, down in zip(sequence, experts.gate_up_proj.detach(), experts.down_proj.detach(), strict=True):
        for name, weight in zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2, 1), down), strict=True):
            getattr(expert, name).weight = nn.Parameter(weight.T, requires_grad=False)
    return sequence.train(experts.training)
