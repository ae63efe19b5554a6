"""The parser, which answers before torch is imported."""

import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path
from pkgutil import resolve_name

import pytest

from hf_quant_cache import cli
from hf_quant_cache_flags import COMMANDS, choices

ROOT = Path(__file__).parents[2]
ORIGINALS = {
    "DYNAMIC_TYPES": "formats",
    "DYNAMIC_FORMATS": "config",
    "STRATEGIES": "calibration.calibrate",
    "METHODS": "calibration.calibrate",
    "SCALINGS": "linears",
    "PEERS": "evaluation.peers",
    "RANDOM_MODELS": "bench.contenders",
    "CONTENDERS": "bench.contenders",
    "NO_WINDOW": "ops.arguments",
}


def python(*arguments, cwd=ROOT):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


def console_script():
    (setup := ConfigParser()).read(ROOT / "setup.cfg")
    target = setup["options.entry_points"]["console_scripts"].split()[-1]
    return ["-c", f"import pkgutil; pkgutil.resolve_name({target!r})()"]


@pytest.mark.parametrize("program", [console_script(), ["-m", "hf_quant_cache"]], ids=["script", "module"])
@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("--help", 0, "calibrate"),
        ("--version", 0, "hf-quant-cache 0."),
        ("chat --device cpu --prompt-memory 1GiB --help", 0, "--temperature"),
        ("chat", 2, "required: MODEL"),
        ("plan model \x1b[2J", 2, r"unrecognized arguments: \x1b[2J"),
    ],
)
def test_help_and_usage_errors_do_not_import_torch(program, arguments, status, text):
    done = python("-X", "importtime", *program, *arguments.split())
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status and text in done.stdout + done.stderr
    assert "argparse" in imported and not imported & {"torch", "transformers"}


def test_another_module_that_imports_the_package_keeps_its_arguments(tmp_path):
    (tmp_path / "program").mkdir()
    stop_at_torch = f"import sys; sys.path.insert(0, {str(ROOT)!r}); sys.modules['torch'] = None\n"
    (tmp_path / "program/__init__.py").write_text(f"{stop_at_torch}import hf_quant_cache")
    assert "import of torch halted" in python("-m", "program", "--help", "hf_quant_cache", cwd=tmp_path).stderr


@pytest.mark.parametrize("command", [each.__name__.replace("_", "-") for each in COMMANDS])
def test_each_command_has_help_and_a_module(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert f"usage: hf-quant-cache {command} " in capsys.readouterr().out and cli.COMMANDS[command].run


@pytest.mark.parametrize("name", [name for name in vars(choices) if name.isupper()])
def test_a_copied_name_equals_its_original(name):
    original = resolve_name(f"hf_quant_cache.{ORIGINALS[name]}:{name}")
    assert getattr(choices, name) == (tuple(original) if isinstance(original, dict) else original)
