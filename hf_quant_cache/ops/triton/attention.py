"""Attention over the codes, in one launch.

A program has one split of one KV head's context, and a block of the query rows that share the head. The last split
also takes the exact tokens and the step's own.

A decode step's new token is written in the same launch, and no program waits for another. Without centres, the last
split writes its codes and is the only one to read them. With centres, the last split writes and reads its exact row,
and two more programs write its codes. They may move the page's centre, but only while all its tokens are exact, and so
while no split uses it.

With `T.is_latent` both sides are scored, and the keys are what is summed. `T.output` is the side that is summed.
"""

import triton
import triton.language as tl

from .addressing import (
    EXACT_TOKENS,
    FIRST_TOKENS,
    RECENT_TOKENS,
    Head,
    find_pages,
    load_either_exact,
    load_rows,
    open_head,
    state_rows,
)
from .chosen import chosen_exact_tokens
from .decode import decode_blocks
from .launch import kernel
from .prefill import add_own_tokens, prefill_blocks
from .rotation import rotate_query, unrotate
from .rounding import round_to
from .softmax import LOG2_E, Query, Rows, add_tokens, log_sum_exp, normalised, product, restrict
from .splits import merge_splits
from .unpacking import plain_halves
from .writing import new_states, write_codes, write_exact


@triton.jit
def _exact_scores(q: tl.tensor, scale: tl.tensor, exact: tl.tuple, T: tl.constexpr) -> tl.tensor:
    """These keys have no centre, so a large offset would use up float16's 11 bits. Two bytes lose nothing."""
    keys, key_scales = exact
    scores = tl.zeros((q.shape[0], keys.shape[0]), tl.float32)
    for byte in tl.range(0, 2, num_stages=1, disable_licm=True):  # Or the whole query would stay in registers.
        part = (keys & tl.where(byte == 0, -256, 255).to(tl.int16)).to(tl.float16)
        scores = product(q, tl.trans(plain_halves(part, T.output)), scores, T)
    return scores * scale[:, None] * key_scales[None, :]


@triton.jit
def _add_exact_tokens(state: tl.tuple, h: Head, rows: Rows, q: Query, L: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    chosen = chosen_exact_tokens(h, rows) if T.has_chosen else None
    for first in tl.range(0, EXACT_TOKENS, T.float_block, num_stages=1, disable_licm=True):
        index = first + tl.arange(0, T.float_block)
        positions = tl.where(index < FIRST_TOKENS, h.first + index, rows.exact_from + index - FIRST_TOKENS)
        is_live = (positions >= rows.start) & (positions < rows.stop) & find_pages(h, positions, L)[1]
        if T.has_chosen:
            is_live &= (chosen >> index) & 1 != 0
        in_firsts = is_live & (index < FIRST_TOKENS) & (positions < rows.exact_from)
        in_recents = is_live & (index >= FIRST_TOKENS)
        scores = _exact_scores(q.main, q.scale, load_either_exact(h, positions, in_firsts, in_recents, L, L.keys), T)
        if T.is_latent:
            rotary = load_either_exact(h, positions, in_firsts, in_recents, L, L.values)
            scores += _exact_scores(q.rotary, q.rotary_scale, rotary, T)
        is_held = (in_firsts | in_recents)[None, :]
        scores, is_seen = restrict(scores, is_held, positions[None, :], None, rows, T.is_history_causal, T)
        values, value_scales = load_either_exact(h, positions, in_firsts, in_recents, L, T.output)
        # In the range of 8-bit codes, so that the weights of both kinds of token fit float16 together.
        values = plain_halves(values.to(tl.float16) * 2.0**-8, T.output)
        state = add_tokens(state, scores, is_seen, values, value_scales * 256, T)
    return state


@triton.jit
def _static_scale(h: Head, stand_ins: tl.tensor, query_heads: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """`[rows]`."""
    return tl.load(h.constants + S.constants_at + 0 * query_heads if stand_ins is None else stand_ins + query_heads)


@triton.jit
def _query_part(h: Head, source: tl.tuple, stand_ins: tl.tensor, FOR_CODES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    pointers, is_row, query_heads, unit = source
    plain = load_rows(pointers, is_row, S)
    q, scale = normalised(rotate_query(plain, h.constants, S) if FOR_CODES else plain)
    scale *= unit
    if FOR_CODES and not S.is_dynamic:
        scale *= _static_scale(h, stand_ins, query_heads, S)
    return q, scale


@triton.jit
def _load_query(
    h: Head, source: tl.tuple, qk_scale: tl.tensor, FOR_CODES: tl.constexpr, L: tl.constexpr, T: tl.constexpr
) -> Query:
    """`source` is pointers to the rows, whether they exist, their query heads, and the unit of the scores."""
    main, scale = _query_part(h, source, qk_scale, FOR_CODES, L.keys)
    rotary, rotary_scale = main, scale
    if T.is_latent:
        rest = source[0] + L.keys.width, source[1], source[2], source[3]
        rotary, rotary_scale = _query_part(h, rest, None, FOR_CODES, L.values)
    return Query(main, scale, rotary, rotary_scale)


@triton.jit
def _query_rows(first_row: tl.tensor, head: tl.tensor, group: tl.tensor, steps: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Whether each row exists, its query head and its step, all `[rows]`. Spare rows repeat the last one."""
    stride = _rows_per_step(group, T)
    end = first_row // stride * stride + group if T.has_chosen else group * steps
    row = tl.minimum(first_row + tl.arange(0, T.rows), end - 1)
    return first_row + tl.arange(0, T.rows) < end, head * group + row % stride, row // stride


@triton.jit
def _rows_per_step(group: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Each step chooses its own tokens, so then a program's rows are all of one step."""
    return tl.cdiv(group, T.rows) * T.rows if T.has_chosen else group


@kernel
def attention_kernel(
    memory: tl.tuple,
    keys: tl.tuple,  # [batch, heads, steps, width], read only with `T.writes` or `T.has_own`
    values: tl.tuple,
    query: tl.tuple,  # [batch, heads * group, steps, key width], and with `T.is_latent` the values' width more
    scoring: tl.tuple,  # The mask, the sinks, stand-ins for the static scales, and chosen columns. Each may be None.
    output: tl.tensor,  # Contiguous [batch, steps, heads * group, width]
    lse: tl.tensor,  # Contiguous float32 [batch, steps, heads * group], or None
    scratch: tl.tuple,  # The splits' states and tickets.
    page_count: tl.int32,
    firsts_count: tl.int32,
    recents_count: tl.int32,
    entries: tl.int32,
    length: tl.int32,
    origin: tl.int32,
    window: tl.int32,
    columns: tl.int32,
    group: tl.int32,  # Query heads per KV head.
    steps: tl.int32,
    causal_window: tl.int32,
    chosen_heads: tl.int32,  # The chosen columns are contiguous [batch, chosen_heads, steps, chosen_count].
    chosen_count: tl.int32,
    mask_batch_stride: tl.int64,  # Each is 0 where the mask broadcasts.
    mask_head_stride: tl.int64,
    mask_step_stride: tl.int64,
    scale: tl.float32,
    softcap: tl.float32,
    L: tl.constexpr,
    T: tl.constexpr,
) -> None:
    K: tl.constexpr = L.keys
    V: tl.constexpr = L.values
    OUT: tl.constexpr = T.output
    mask, sinks, qk_scale, v_scale, chosen = scoring
    partials, tickets = scratch
    program, split, most_splits = tl.program_id(0), tl.program_id(1) - T.writers, tl.num_programs(1) - T.writers
    step_rows = _rows_per_step(group, T)
    row_blocks = tl.cdiv(step_rows * steps, T.rows)
    sequence, head = program // row_blocks // L.heads, program // row_blocks % L.heads
    first_row = (row_blocks - 1 - program % row_blocks) * T.rows  # Later rows see more, so they start first.
    h = open_head(memory, (page_count, firsts_count, recents_count, entries, length, origin), sequence, head, L)
    exact_from = tl.maximum(h.recent_from, h.length - RECENT_TOKENS)
    if T.writes:
        is_written = h.length <= h.origin + columns
        new_keys = new_states(keys, sequence, head, h.length - 1)
        new_values = new_states(values, sequence, head, h.length - 1)
        if L.is_centred:
            exact_from = tl.minimum(exact_from, h.length - 1)
            if split < 0:
                if is_written & (first_row == 0):
                    if split == -1:
                        write_codes(h, new_keys, 0, T.chunk, L, K)
                    else:
                        write_codes(h, new_values, 0, T.chunk, L, V)
                return

    is_row, query_heads, step = _query_rows(first_row, head, group, steps, T)
    first_position = h.length - (0 if T.has_own else steps)
    lowest = tl.maximum(tl.maximum(h.origin, 0), first_position + first_row // step_rows - causal_window + 1)
    highest = h.origin + columns
    if T.is_causal:
        highest = tl.minimum(highest, first_position + (first_row + T.rows - 1) // step_rows + 1)
    start, stop = tl.maximum(lowest, h.length - window), tl.minimum(highest, h.length)

    # The grid is fixed for a CUDA graph's sake; the length decides how many of its splits have work.
    first_block = 0 if T.has_chosen else start // T.block
    blocks = tl.where(start < stop, tl.cdiv(chosen_count if T.has_chosen else stop, T.block) - first_block, 0)
    work = blocks + T.last_split_blocks + (steps // T.block if T.has_own else 0)
    split_blocks = tl.maximum(tl.cdiv(work, most_splits), T.min_blocks)
    splits = tl.maximum(tl.cdiv(work if L.is_centred or T.has_own else blocks, split_blocks), 1)
    if split >= splits:
        return
    if T.writes:  # noqa: SIM102 - one condition is settled at compile time, the other at run time.
        if is_written & (split == splits - 1):  # Each block of rows writes the same bytes.
            if L.is_centred:
                write_exact(h, new_keys, h.length - 1 + tl.arange(0, 1), L, K)
                write_exact(h, new_values, h.length - 1 + tl.arange(0, 1), L, V)
            else:
                write_codes(h, new_keys, 0, 1, L, K)
                write_codes(h, new_values, 0, 1, L, V)
            tl.debug_barrier()

    mask_rows = h.table
    if T.has_mask:
        mask_rows = mask + (sequence.to(tl.int64) * mask_batch_stride - h.origin)
        if T.mask_has_rows:
            mask_rows += query_heads.to(tl.int64) * mask_head_stride + step.to(tl.int64) * mask_step_stride
    own_chosen = h.table
    if T.has_chosen:
        owner = sequence.to(tl.int64) * chosen_heads + head % chosen_heads
        own_chosen = chosen + (owner * steps + first_row // step_rows) * chosen_count
    rows = Rows(
        first_position + step, mask_rows, h.origin, columns, causal_window, softcap, start, stop, exact_from,
        own_chosen, chosen_count,
    )  # fmt: skip
    score_unit = scale * (1.0 if T.has_softcap else LOG2_E)
    source = state_rows(query, sequence, query_heads, step), is_row, query_heads, score_unit
    q = _load_query(h, source, qk_scale, True, L, T)

    first_block += split * split_blocks
    own_blocks = tl.minimum(split_blocks, blocks - split * split_blocks)
    if T.is_long:
        state = prefill_blocks(h, rows, q, first_block, own_blocks, L, T)
    else:
        state = decode_blocks(h, rows, q, first_block, own_blocks, L, T)
    if L.is_centred:  # noqa: SIM102
        if split == splits - 1:
            state = _add_exact_tokens(state, h, rows, q, L, T)
    # Kept through the loops, these would spill. A zero that the compiler cannot see makes it compute them again.
    is_row, query_heads, step = _query_rows(first_row + tl.minimum(steps, 0), head, group, steps, T)
    if not OUT.is_dynamic:
        state = (state[0], state[1] * _static_scale(h, v_scale, query_heads, OUT)[:, None], state[2])
    if T.has_own:
        state = (state[0], unrotate(state[1], h.constants, OUT), state[2])
        if split == splits - 1:
            own = (keys, values, sequence, head, h.length)
            own_start, own_stop = tl.maximum(lowest, h.length), tl.minimum(highest, h.length + steps)
            source = state_rows(query, sequence, query_heads, step), is_row, query_heads, score_unit
            state = add_own_tokens(
                state, rows, _load_query(h, source, None, False, L, T), own, own_start, own_stop, L, T
            )

    partials += program.to(tl.int64) * most_splits * T.state_floats
    is_last, state = merge_splits(state, partials, tickets + program * T.tickets, split, splits, is_row, T)
    if is_last:
        top, total, weight = state
        sink = tl.full(top.shape, float("-inf"), tl.float32)
        if sinks is not None:
            sink = tl.load(sinks + query_heads).to(tl.float32) * LOG2_E
        row = (sequence.to(tl.int64) * steps + step) * (L.heads * group) + query_heads
        if lse is not None:
            tl.store(lse + row, log_sum_exp(top, weight, sink), is_row)
        if sinks is not None:
            weight += tl.exp2(sink - top)
        total /= tl.where(weight == 0, 1.0, weight)[:, None]
        if not T.has_own:
            total = unrotate(total, h.constants, OUT)
        channels = tl.arange(0, OUT.span)[None, :]
        total = round_to(total, output.dtype.element_ty).to(output.dtype.element_ty)
        tl.store(output + (row * OUT.width)[:, None] + channels, total, is_row[:, None] & (channels < OUT.width))
