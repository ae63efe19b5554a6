"""Imports point downward only."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "hf_quant_cache"
KERNEL_LAYERS = ["formats", "ops", "storage"]
# From the bottom up. A new package or module has to be given its place here.
LAYERS = [
    *KERNEL_LAYERS,
    *("sums", "_releases", "_compat", "layer_specs", "checkpoint", "config", "named_formats"),
    *("cache", "reuse", "integration", "linears", "serving"),
    *("texts", "evaluation", "calibration", "bench", "__init__", "cli", "__main__"),
]


def layer_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


PRESENT = sorted(set(map(layer_of, PACKAGE.rglob("*.py"))))


def imports_in(file):
    """Every module or name that it imports, also inside functions, as a tuple of names."""
    package = ".".join(file.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((*module.split("."), alias.name) for alias in node.names)


def imports_of(layer):
    return [name for file in PACKAGE.rglob("*.py") if layer_of(file) == layer for name in imports_in(file)]


def layers_imported_by(layer):
    """A name that is no layer comes from the package's `__init__`."""
    own = (name[1:] for name in imports_of(layer) if name[0] == PACKAGE.name)
    return {name[0] if name and name[0] in PRESENT else "__init__" for name in own}


def test_every_package_and_module_has_its_place():
    assert {"ops", "cli"} <= set(PRESENT) <= set(LAYERS)


@pytest.mark.parametrize("layer", [layer for layer in PRESENT if layer in KERNEL_LAYERS])
def test_the_kernels_know_nothing_of_transformers(layer):
    assert not {name[0] for name in imports_of(layer)} & {"transformers", "compressed_tensors"}


@pytest.mark.parametrize("layer", PRESENT)
def test_no_layer_imports_one_above_it(layer):
    assert layers_imported_by(layer) <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_no_files_import_each_other():
    """Imports inside functions count too."""
    files = {file.relative_to(PACKAGE.parent).with_suffix("").parts: file for file in PACKAGE.rglob("*.py")}
    files = {name[:-1] if name[-1] == "__init__" else name: file for name, file in files.items()}
    graph = {}
    for name, file in files.items():
        imported = (each if each in files else each[:-1] for each in imports_in(file))
        graph[name] = {each for each in imported if each in files and each != name}
    TopologicalSorter(graph).prepare()
