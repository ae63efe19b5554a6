"""Writing into a folder that has files already, or that a killed write has left."""

import shutil
from pathlib import Path

import pytest

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.checkpoint.staging import check_writable, staged

from ..calibration.subjects import saved_model
from .builders import KEY_SCALES, VALUE_SCALES
from .test_writing import contents

OLD, NEW = (Config(dtype, KEY_SCALES, VALUE_SCALES) for dtype in ("fp8", "int8"))
USERS_FILES = (".git/HEAD", "notes.txt", "results.json", "lora.safetensors", "additional_chat_templates/mine.jinja")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {size: saved_model(folder / size, max_shard_size=size) for size in ("1GB", "60KB", "40KB")}


def add(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


@pytest.mark.parametrize(("old", "new"), [("1GB", "60KB"), ("60KB", "1GB"), ("40KB", "60KB")])
def test_the_result_is_a_fresh_output_and_the_users_files(tmp_path, sources, old, new):
    OLD.save_pretrained(tmp_path / "out", sources[old])
    OLD.save_pretrained(tmp_path / "out")
    NEW.save_pretrained(tmp_path / "fresh", sources[new])
    for name in ("out", "fresh"):
        add(tmp_path / name, *USERS_FILES)
    NEW.save_pretrained(tmp_path / "out", sources[new], overwrite=True)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_leftover_that_transformers_would_load_is_kept_and_named(tmp_path, sources):
    OLD.save_pretrained(tmp_path, sources["1GB"])
    add(tmp_path, "added_tokens.json")
    with pytest.warns(UserWarning, match="still holds added_tokens.json, which"):
        NEW.save_pretrained(tmp_path, sources["1GB"], overwrite=True)
    assert (tmp_path / "added_tokens.json").read_text() == "mine"


@pytest.mark.parametrize("config", ['{"port": 8000}', "// settings"])
def test_another_programs_config_is_no_checkpoint(tmp_path, sources, config):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(ValueError, match="not a checkpoint"):
        NEW.save_pretrained(tmp_path, sources["1GB"], overwrite=True)
    assert (tmp_path / "config.json").read_text() == config


@pytest.mark.parametrize(("there", "written"), [("a/b", "a"), ("a", "a/b")])
def test_a_file_and_a_folder_never_replace_each_other(tmp_path, there, written):
    add(tmp_path, there)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="has to go"), staged(tmp_path, True) as new:
        add(new, written)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("has_earlier_output", [False, True])
def test_a_write_killed_at_any_move_leaves_the_old_output_or_the_new(
    tmp_path, sources, monkeypatch, has_earlier_output
):
    (out := tmp_path / "out").mkdir()
    if has_earlier_output:
        OLD.save_pretrained(out, sources["60KB"])
        add(out, "notes.txt")
    before, rename, killed = contents(out), Path.rename, []

    def rename_after_a_snapshot(origin, destination):
        killed.append(shutil.copytree(out, tmp_path / str(len(killed))))  # What SIGKILL would leave, with no lock held.
        return rename(origin, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_after_a_snapshot)
        NEW.save_pretrained(out, sources["1GB"], overwrite=has_earlier_output)
    assert not any((folder / "config.json").exists() for folder in killed[1:])
    NEW.save_pretrained(killed[0], sources["1GB"], overwrite=has_earlier_output)
    outcomes = set()
    for folder in killed[1:]:
        check_writable(folder, overwrite=True)
        outcomes.add([before, contents(out)].index(contents(folder)))
    assert contents(killed[0]) == contents(out)
    assert outcomes == ({0, 1} if has_earlier_output else {1})


def test_a_running_write_is_not_taken_for_a_killed_one(tmp_path):
    with staged(tmp_path / "first", False) as first:
        first.write_text("1")
        with staged(tmp_path / "second", False) as second:
            second.write_text("2")
    assert contents(tmp_path) == {Path("first"): b"1", Path("second"): b"2"}


def test_an_older_releases_scratch_folder_is_ignored_and_kept(tmp_path, sources):
    add(tmp_path, ".staging-abcd1234/old/notes.txt")
    NEW.save_pretrained(tmp_path, sources["1GB"])
    assert (tmp_path / ".staging-abcd1234/old/notes.txt").exists()
