"""Most of the time in Triton's interpreter goes into working out the same few types again for each operation."""

from functools import cache


def remembered(function, key):
    """`function` must be pure, and `key` tell its arguments apart."""
    results = {}

    def lookup(*arguments):
        try:
            return results[key(*arguments)]
        except KeyError:
            return results.setdefault(key(*arguments), function(*arguments))

    return lookup


def fields_after(initialise, kind):
    """What an `__init__` sets."""
    return lambda *arguments: initialise(made := object.__new__(kind), *arguments) or vars(made)


@cache
def remember_types():
    """Each answer still comes from Triton's own code, and so does each refusal."""
    import triton.language as tl
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    def block_key(element, shape):
        return element.name, *map(int, shape)

    block_fields = remembered(fields_after(tl.block_type.__init__, tl.block_type), block_key)
    tl.block_type.__init__ = lambda self, element, shape: vars(self).update(block_fields(element, shape))
    tensor_fields = remembered(fields_after(tl.tensor.__init__, tl.tensor), lambda _, kind: kind.name)
    tl.tensor.__init__ = lambda self, handle, kind: vars(self).update(tensor_fields(None, kind), handle=handle)
    interpreter._get_np_dtype = remembered(interpreter._get_np_dtype, lambda kind: kind.name)
    TritonSemantic.computation_type_impl = remembered(
        TritonSemantic.computation_type_impl, lambda _, a, is_scalar, b, *rest: (a.name, is_scalar, b.name, *rest)
    )
    broadcast = TritonSemantic.broadcast_impl_value
    TritonSemantic.broadcast_impl_value = lambda self, a, b: (
        (a, b) if a.handle.data.shape == b.handle.data.shape and len(a.shape) == len(b.shape) else broadcast(self, a, b)
    )
