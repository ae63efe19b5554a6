"""Prompts on disk: private, shared by processes, and never trusted."""

import errno
import os
import stat

import pytest

from hf_quant_cache import PromptStore
from hf_quant_cache.reuse import folder

from ..families import tiny_model
from .asking import ask, words
from .test_reuse import TEXT, followed


def files_in(path):
    return sorted(path.glob("*.prompt"))


@pytest.mark.parametrize("family", ["Llama", "Gemma 3", "Qwen 3.5"])
def test_a_chat_outlives_a_restart_in_files_that_only_their_owner_reads(family, tmp_path):
    path = tmp_path / "new" / "prompts"
    _, answered = ask(tiny_model(family), PromptStore(folder=path)._apart(b"a secret"), TEXT, tolerance=0.05)
    store = PromptStore(folder=path)
    assert store.stats().disk_bytes == sum(file.stat().st_size for file in files_in(path)) > 0
    assert not any(stat.S_IMODE(each.stat().st_mode) & 0o077 for each in (path, *path.iterdir()))
    assert not any(b"secret" in file.read_bytes() for file in path.iterdir())
    assert ask(tiny_model(family), store._apart(b"a secret"), followed(answered[0]), tolerance=0.05)[0] == 305
    assert ask(tiny_model(family), store, TEXT, tolerance=0.05)[0] == 0
    assert ask(tiny_model(family, seed=1), store, TEXT, tolerance=0.05)[0] == 0


DAMAGE = {
    "cut": lambda contents, _: contents[: len(contents) // 2],
    "empty": lambda *_: b"",
    "a flipped bit": lambda contents, _: contents[:-9] + bytes([contents[-9] ^ 1]) + contents[-8:],
    "another page's": lambda _, other: other,
    "foreign": lambda *_: b"Dear diary",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_bad_files_are_a_miss_with_one_line_and_are_written_anew(damage, tmp_path, caplog):
    ask(model := tiny_model(), PromptStore(folder=tmp_path), TEXT)
    contents = [file.read_bytes() for file in files_in(tmp_path)]
    for index, file in enumerate(files_in(tmp_path)):
        file.write_bytes(DAMAGE[damage](contents[index], contents[index - 1]))
    (tmp_path / ".hf-quant-cache.bytes").write_text("lots")
    assert ask(model, PromptStore(folder=tmp_path), TEXT, tolerance=0)[0] == 0
    assert len(caplog.records) == 1 and "damaged" in caplog.text
    assert ask(model, PromptStore(folder=tmp_path), followed(TEXT))[0] == 300


def test_the_pages_before_a_damaged_one_still_serve(tmp_path):
    ask(model := tiny_model(), PromptStore(folder=tmp_path), TEXT)
    sorted(files_in(tmp_path), key=os.path.getmtime)[2].write_bytes(b"")
    assert 0 < ask(model, PromptStore(folder=tmp_path), followed(TEXT))[0] < 300


def test_two_stores_keep_one_limit_and_delete_only_their_own_files(tmp_path):
    foreign = {tmp_path / name: b"mine" * 9 for name in ("notes.txt", "a.prompt", f"{'0' * 64}.prompt")}
    for file, contents in foreign.items():
        file.write_bytes(contents)
        os.utime(file, (0, 0))
    model, stores = tiny_model(), [PromptStore(0, tmp_path, 200_000) for _ in range(2)]
    for seed in range(8):
        ask(model, stores[seed % 2], words(200, seed))
        assert ask(model, stores[1 - seed % 2], followed(words(200, 0), seed=seed))[0] >= 200
        assert sum(file.stat().st_size for file in tmp_path.iterdir() if file not in foreign) <= 200_000
    assert [ask(model, stores[0], followed(words(200, seed)))[0] for seed in (7, 1)] == [200, 0]
    assert all(file.read_bytes() == contents for file, contents in foreign.items())


@pytest.mark.parametrize("failure", ["a full disk", "a kill"])
def test_a_write_that_fails_loses_no_other_entry_and_leaves_nothing(failure, tmp_path, monkeypatch, caplog):
    ask(model := tiny_model(), store := PromptStore(folder=tmp_path), TEXT)
    before, write = sorted(tmp_path.iterdir()), folder._write

    def fail(file, *chunks):
        write(file, chunks[0])
        if len(chunks) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(folder, "_write", fail)
        if failure == "a kill":
            patch.setattr(folder.Path, "unlink", lambda file, **_: file.name.endswith("draft") or os.unlink(file))
        ask(model, store, words(200, 1))
    assert "No space left" in caplog.text and ask(model, PromptStore(0, tmp_path, "1GB"), TEXT[:280])[0] == 256
    assert set(before) <= set(tmp_path.iterdir()) and not list(tmp_path.glob("*draft"))


def test_bad_arguments(tmp_path):
    (tmp_path / "file").touch()
    for options, message in (
        ({"max_memory": "much"}, "`max_memory` must be"),
        ({"max_disk": -1}, "`max_disk` must be"),
        ({"folder": tmp_path / "file"}, "Cannot keep prompts in"),
    ):
        with pytest.raises(ValueError, match=message):
            PromptStore(**options)
