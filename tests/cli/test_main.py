"""What all the commands share."""

import io
import logging
import sys
import warnings
from importlib.metadata import version

import pytest
from tqdm import tqdm

from hf_quant_cache.cli import inspect, main
from hf_quant_cache.cli.terminal import plain_output

from ..calibration.subjects import saved_model, some_texts
from ..checkpoint.builders import checkpoint, scheme
from .running import error_of, output_of

CODES, SPELLED = "\x1b[2J\x9b\x07\udc9b", r"\x1b[2J\x9b\x07\udc9b"


def last_line_on_exit(capsys, status, *arguments):
    with pytest.raises(SystemExit, match=str(status)):
        main(arguments)
    return "".join(capsys.readouterr()).splitlines()[-1]


def test_version(capsys):
    assert last_line_on_exit(capsys, 0, "--version") == f"hf-quant-cache {version('hf-quant-cache')}"


@pytest.mark.parametrize("device", ["meta", "cuda:99", "hpu", "xla", "graphics"])
def test_an_unusable_device_is_named(capsys, device):
    assert f"cannot use '{device}'" in last_line_on_exit(capsys, 2, "bench", "--device", device)


def test_an_error_advises_flags_and_not_python_arguments(capsys, tmp_path):
    model = saved_model(tmp_path / "model")
    assert main(["generate", str(model), *some_texts(1500), "--max-cache-memory", "50KB"]) == 1
    assert "raise --max-cache-memory, or pass --min-dtype int2, or pass --evict to" in capsys.readouterr().err
    assert "--strategy balanced" in error_of(capsys, "calibrate", model, "--dtype", "int2", "-o", tmp_path / "out")


@pytest.mark.parametrize("command", ["generate {} w1", "chat {}", "plan {}", "bench {}", "evaluate {} --texts t.txt"])
def test_a_mistyped_folder_is_named(capsys, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.txt").write_text("w1")
    assert "is not a local folder" in error_of(capsys, *command.format("./missing").split())


def test_errors_spell_out_escape_codes(capsys, tmp_path):
    assert SPELLED in last_line_on_exit(capsys, 2, "inspect", "model", CODES)
    (tmp_path / "a\x1b[2J").mkdir()
    assert r"a\x1b[2J. Check" in error_of(capsys, "inspect", tmp_path / "a\x1b[2J")
    assert r"\x1b[2j8 codes" in error_of(capsys, "inspect", checkpoint(tmp_path, scheme(type="\x1b[2J")))


def test_warnings_logs_and_tracebacks_spell_them_out_too(capsys, monkeypatch):
    def run(arguments):
        warnings.warn(CODES, stacklevel=1)
        logger.error(CODES)
        raise RuntimeError(CODES)

    logger = logging.getLogger("a_library")
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler()])
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(
        warnings, "showwarning", lambda message, *_: print(message, file=sys.stderr)
    )  # pytest hides it.
    monkeypatch.setattr(inspect, "run", run)
    assert main(["inspect", "model"]) == 1
    errors = capsys.readouterr().err
    assert errors.count(SPELLED) == 3 and errors.startswith(f"{SPELLED}\n{SPELLED}\nTraceback")
    assert logger.handlers[0].stream is sys.stderr


def test_an_answer_keeps_its_layout_and_its_script(capsys, monkeypatch):
    text = "a\tb\r\n\u200c\u00a0é\n"
    monkeypatch.setattr(inspect, "run", lambda _: print(f"\r{text}{CODES}", end=""))
    assert output_of(capsys, "inspect", "model") == rf"\r{text}{SPELLED}"


def test_nested_progress_bars_still_move(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    with plain_output(), tqdm(total=1), tqdm(total=1, leave=False):
        pass
    assert "\x1b[A" in stderr.getvalue() and "\r" in stderr.getvalue() and "\\" not in stderr.getvalue()
