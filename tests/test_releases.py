"""A release of another library that renames what we rely on is named as the cause."""

import importlib
import re
import sys
from configparser import ConfigParser
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import pytest
import transformers

from hf_quant_cache import _releases, integration
from hf_quant_cache.integration.patches import BORROWED, PATCHES

NAMED = rf"does not work with transformers {re.escape(transformers.__version__)}: .*"


def remove(monkeypatch, name):
    owner, _, attribute = name.replace(":", ".").rpartition(".")
    monkeypatch.delattr(resolve_name(owner), attribute)


@pytest.mark.parametrize(
    "name",
    [
        "transformers.modeling_flash_attention_utils:_flash_attention_forward",
        "transformers.cache_utils:CacheLayerMixin",
    ],
)
def test_a_name_that_is_missing_at_import(name, monkeypatch):
    remove(monkeypatch, name)
    with monkeypatch.context() as fresh:
        # The operators of the lowest layers can be registered only once.
        for module in [each for each in sys.modules if re.match(r"hf_quant_cache(?!\.ops|\.formats)\b", each)]:
            fresh.delitem(sys.modules, module)
        before = set(sys.modules)
        with pytest.raises(ImportError, match=NAMED + name.rpartition(":")[2]):
            importlib.import_module("hf_quant_cache")
        for module in set(sys.modules) - before:
            del sys.modules[module]


@pytest.mark.parametrize("name", BORROWED)
def test_a_private_name_that_is_needed_only_later(name, monkeypatch):
    remove(monkeypatch, name)
    with pytest.raises(ImportError, match=NAMED + name.rpartition(".")[2]):
        integration.install()


@pytest.mark.parametrize("owner", ["transformers:Renamed", "transformers.renamed:Model"])
def test_the_class_or_the_module_of_a_patch(owner):
    with pytest.raises(ImportError, match=NAMED + "enamed"):
        replace(PATCHES[0], owner=owner).install()


@pytest.mark.parametrize(("code", "kind"), [("import absent", ModuleNotFoundError), ("None.name", AttributeError)])
def test_other_errors_stay_as_they_are(code, kind):
    with pytest.raises(kind), _releases.naming_the_release():
        exec(code)


def test_a_release_past_the_bound_warns(recwarn):
    (setup := ConfigParser()).read(Path(__file__).parents[1] / "setup.cfg")
    assert f"transformers{_releases.TRANSFORMERS}" in setup["options"]["install_requires"].split()
    _releases.warn_if_untested(transformers.__version__)
    assert not recwarn
    with pytest.warns(UserWarning, match=r"not been tested with transformers 6\.0"):
        _releases.warn_if_untested("6.0.0.dev0")
