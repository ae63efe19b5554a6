"""What `update()` returns: keys and values that are dequantized only if something other than our kernel reads them."""

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    from .history import History


class LazyStates(Tensor):
    """A read-only tensor that dequantizes its history at the first operation on it."""

    quantized_source: tuple["History", int]  # And 0 for its keys or 1 for its values.

    # Otherwise even `.shape` goes through Python.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _plain(self) -> Tensor:
        history, side = self.quantized_source
        return history.dequantized()[side]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            for index, parameter in enumerate(func._schema.arguments):
                given = args[index] if index < len(args) else kwargs.get(parameter.name)
                is_written = parameter.alias_info is not None and parameter.alias_info.is_write
                if is_written and any(isinstance(leaf, cls) for leaf in tree_leaves(given)):
                    _refuse_write()
        args, kwargs = tree_map_only(cls, cls._plain, (args, kwargs))
        return func(*args, **kwargs)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse_write()

    # These read memory without going through the dispatcher.

    def data_ptr(self) -> int:
        return self._plain().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def tolist(self) -> list:
        return self._plain().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self._plain().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


def lazy_pair(history: "History") -> tuple[Tensor, Tensor]:
    layout, device, context = history.store.layout, history.store.pages.device, history.context
    shape = (context.block_table.shape[0], layout.heads, context.columns)
    keys = Tensor._make_wrapper_subclass(LazyStates, (*shape, layout.keys.width), dtype=layout.dtype, device=device)
    values = Tensor._make_wrapper_subclass(LazyStates, (*shape, layout.values.width), dtype=layout.dtype, device=device)
    keys.quantized_source, values.quantized_source = (history, 0), (history, 1)
    return keys, values


def _refuse_write() -> NoReturn:
    raise ValueError("Keys and values from a quantized cache are read-only: a write would not reach it. Clone them.")


class NoGradient(torch.autograd.Function):
    """Lets a forward pass run with gradients enabled, and stops a backward pass that would silently be wrong."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, result: list[Tensor]) -> Tensor:
        return result[0]  # In a list, so that autograd takes it for a new tensor and leaves its class alone.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise ValueError("Attention over a quantized cache has no gradient. Train with `use_cache=False`.")
