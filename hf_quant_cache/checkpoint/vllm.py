"""Whether vLLM would use a checkpoint's KV scales. These are the rules of vLLM 0.35."""

from .producers import Declaration

_PER_HEAD = (
    "vLLM starts on per-head scales only on Hopper GPUs or later, and SGLang ignores them. "
    "For other GPUs or for SGLang, calibrate with `--strategy tensor`."
)


def vllm_objection(declaration: Declaration | None) -> str | None:
    """Why vLLM would refuse or ignore the scales, or None if it takes them."""
    if declaration is None:
        return "the scales are not in the checkpoint's state dict"
    if declaration.dtype != "fp8":
        return f"its cache is 8-bit float, not {declaration.dtype}"
    if declaration.dynamic:
        return "it takes static scales only"
    if not declaration.symmetric:
        return "it takes no zero points"
    if declaration.strategy not in ("tensor", "attn_head"):
        return f"it scales by 'tensor' or 'attn_head', not by {declaration.strategy!r}"
    return None


def vllm_caveat(declaration: Declaration | None) -> str | None:
    """What limits the use of scales that vLLM takes."""
    is_per_head = declaration is not None and declaration.strategy == "attn_head"
    return _PER_HEAD if is_per_head and vllm_objection(declaration) is None else None
