"""Which keywords an attention function reads. Models hand it all that they did not use, a tokenizer included."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.integrations.flash_attention import flash_attention_forward

# Flash attention hands its keywords on twice, and the last function drops those that it does not name.
_FLASH_CHAIN = (
    flash_attention_forward,
    flash_utils._flash_attention_forward,
    flash_utils._process_flash_attention_kwargs,
)


@torch.compiler.assume_constant_result
def is_read_by(function: Callable[..., Any], keyword: str) -> bool:
    """True also where the function's source leaves it open."""
    names = _names_read_by(function)
    return names is None or keyword in names


@cache
def _names_read_by(function: Callable[..., Any]) -> frozenset[str] | None:
    if function is flash_attention_forward:
        return frozenset(name for link in _FLASH_CHAIN for name in inspect.signature(link).parameters)
    try:  # From the code itself: a wrapper claims the signature and the source of what it wraps.
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body
    except (AttributeError, OSError, SyntaxError, ValueError):
        return None
    if not isinstance(definition, ast.FunctionDef):
        return None
    parameters = definition.args
    names = [parameter.arg for parameter in (*parameters.args, *parameters.kwonlyargs)]
    if parameters.kwarg is None:
        return frozenset(names)
    rest, nodes = parameters.kwarg.arg, list(ast.walk(definition))
    looked_up = [key for node in nodes if (key := _key_looked_up(node, rest)) is not None]
    uses = sum(isinstance(node, ast.Name) and node.id == rest for node in nodes)
    return frozenset(names + looked_up) if uses == len(looked_up) else None


def _key_looked_up(node: ast.AST, mapping: str) -> Any:
    match node:
        case ast.Call(ast.Attribute(ast.Name(name), "get" | "pop"), [ast.Constant(key), *_]) | ast.Subscript(
            ast.Name(name), ast.Constant(key)
        ) if name == mapping:
            return key
    return None
