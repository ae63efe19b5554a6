"""`chat` in this process, with its questions on standard input."""

import io
import re

import pytest

from hf_quant_cache.cli import chat, main

from ..calibration.subjects import saved_model, some_texts
from .running import error_of

[TEXT] = some_texts(200)


@pytest.fixture
def talk(tmp_path, monkeypatch, capsys):
    """Returns the answers, and each turn's reused and whole tokens."""
    model = saved_model(tmp_path / "model")
    (tmp_path / "manual.txt").write_text(TEXT)

    def run(lines, *flags, is_terminal=False):
        monkeypatch.setattr("sys.stdin", stdin := io.StringIO(lines))
        stdin.isatty = lambda: is_terminal
        capsys.readouterr()
        files = ["--context-file", str(tmp_path / "manual.txt")]
        assert main(["chat", str(model), *files, "--max-new-tokens", "5", "--device", "cpu", *map(str, flags)]) == 0
        output, notes = capsys.readouterr()
        return output.splitlines(), [tuple(map(int, each)) for each in re.findall(r"Reused (\d+) of (\d+)", notes)]

    return run


def test_each_turn_reuses_those_before_it_and_a_folder_outlives_the_run(talk, tmp_path):
    lines = "w1 w2\n\nw3\nw4 w5\n"
    answers, counts = talk(lines, "--prompt-folder", tmp_path / "prompts", "--system", "w7 w8")
    assert len(answers) == 3 and counts[0][0] == 0 and all(whole - reused == 20 for reused, whole in counts[1:])
    assert counts[0][1] < counts[1][1] < counts[2][1] < 250
    assert talk(lines, "--prompt-memory", 0, "--system", "w7 w8") == (answers, [(0, whole) for _, whole in counts])
    assert talk("w9\n", "--prompt-folder", tmp_path / "prompts", "--system", "w7 w8")[1][0][0] > 150
    assert talk("w9\n", "--prompt-folder", tmp_path / "prompts", "--system", "w6 w8")[1][0][0] == 0


def test_sampling_flags(talk):
    greedy, hot = talk("w1\n")[0], ["--temperature", 50, "--top-k", 0]
    assert talk("w1\n", "--temperature", 0, "--top-p", 0.5)[0] == greedy
    assert talk("w1\n", *hot, "--seed", 1) == talk("w1\n", *hot, "--seed", 1)
    assert greedy != talk("w1\n", *hot, "--seed", 1)[0] != talk("w1\n", *hot, "--seed", 2)[0]


def test_at_a_terminal_a_turn_that_is_stopped_or_too_long_is_forgotten(talk, monkeypatch):
    expected, answer, calls = talk("w1\nw3\n"), chat._answer, iter([False, True, False])

    def stop_once(*arguments):
        if next(calls):
            raise KeyboardInterrupt
        return answer(*arguments)

    monkeypatch.setattr(chat, "_answer", stop_once)
    assert talk(f"w1\nw2\n{'w2 ' * 9000}\nw3\n", is_terminal=True) == expected


def test_a_model_without_a_chat_template_is_refused(capsys, tmp_path):
    (saved_model(tmp_path) / "chat_template.jinja").unlink()
    assert "has no chat template" in error_of(capsys, "chat", tmp_path)
