"""Under tensor parallelism a rank sees only some KV heads, and so needs only their scales."""

from dataclasses import replace

import torch
import torch.distributed as dist

from ..formats import Scheme


def for_own_heads(scheme: Scheme, heads: int) -> Scheme:
    """The scheme of the `heads` KV heads that this rank holds. One that fits no sharding is left to be refused."""
    all_heads = len(scheme.scales or scheme.balance or ())
    if all_heads <= heads or all_heads % heads:
        return scheme
    (rank, ranks), shards = _tensor_parallel_position(), all_heads // heads
    if ranks % shards:
        return scheme
    first = rank // (ranks // shards) * heads  # With more ranks than shards, neighbours hold the same heads.
    own = slice(first, first + heads)
    per_head = {name: getattr(scheme, name) for name in ("scales", "zero_points", "balance")}
    return replace(scheme, **{name: rows and rows[own] for name, rows in per_head.items()})


@torch.compiler.assume_constant_result
def _tensor_parallel_position() -> tuple[int, int]:
    """This process's rank among those that share a layer, and their number.

    A cache never sees its model, so this asks the process groups. A mesh axis that spans all ranks has none of its own.
    """
    if not dist.is_available() or not dist.is_initialized():
        return 0, 1
    groups = [group for group in dist.distributed_c10d._world.pg_map if group.group_desc == "mesh_tp"]
    positions = {(group.rank(), group.size()) for group in groups} or {(dist.get_rank(), dist.get_world_size())}
    if len(positions) > 1:
        raise ValueError("This process has several tensor-parallel meshes, so per-head scales cannot be assigned.")
    return positions.pop()
