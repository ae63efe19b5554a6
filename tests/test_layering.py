"""Imports point downward only."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "hf_quant_cache"
LAYERS = ["formats", "ops", "config", "cache", "integration", "bench", "cli"]


def imports_of(layer):
    """Every module that a layer's files import, also inside functions, as a tuple of names."""
    files = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert files
    for file in files:
        package = ".".join(file.relative_to(PACKAGE.parent).parts[:-1])
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (tuple(alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((*module.split("."), alias.name) for alias in node.names)


@pytest.mark.parametrize("layer", ["formats", "ops"])
def test_the_kernels_know_nothing_of_transformers(layer):
    imported = list(imports_of(layer))
    assert not {name[0] for name in imported} & {"transformers", "compressed_tensors"}
    assert {name[1] for name in imported if name[0] == PACKAGE.name} <= {"formats", "ops"}


@pytest.mark.parametrize("layer", LAYERS)
def test_no_layer_imports_one_above_it(layer):
    own = {name[1] for name in imports_of(layer) if name[0] == PACKAGE.name}
    assert not own & set(LAYERS[LAYERS.index(layer) + 1 :])
