"""Writing into a folder that has files already, or that a killed write has left."""

import hashlib
import shutil
from pathlib import Path

import pytest

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.checkpoint import writing
from hf_quant_cache.checkpoint.staging import check_writable, staged

from ..calibration.subjects import saved_model, tiny_model
from .builders import KEY_SCALES, VALUE_SCALES, write_json
from .test_writing import contents

OLD, NEW = (Config(dtype, KEY_SCALES, VALUE_SCALES) for dtype in ("fp8", "int8"))
EXTRAS = ("added_tokens.json", "README.md", "additional_chat_templates/tools.jinja")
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


@pytest.fixture
def with_extras(tmp_path, sources):
    """An output of a model that has more files than the next one."""
    add(source := shutil.copytree(sources["60KB"], tmp_path / "source"), *EXTRAS)
    OLD.save_pretrained(tmp_path / "out", source)
    return tmp_path / "out"


def test_no_file_that_was_written_for_the_earlier_model_stays(tmp_path, sources, with_extras):
    assert all((with_extras / name).exists() for name in EXTRAS)
    for name in ("out", "fresh"):
        NEW.save_pretrained(tmp_path / name, sources["1GB"], overwrite=True)
    assert contents(with_extras) == contents(tmp_path / "fresh") | {Path("additional_chat_templates"): False}


@pytest.mark.parametrize("change", ["edit", "no list", "foreign weights"])
def test_a_leftover_that_may_not_be_ours_is_named_and_nothing_changes(sources, with_extras, change):
    name = "model-00009-of-00009.safetensors" if change == "foreign weights" else "added_tokens.json"
    if change == "no list":
        (with_extras / "kv_cache_files.json").unlink()
    else:
        (with_extras / name).write_text("edited")
    before = contents(with_extras)
    with pytest.raises(ValueError, match=f"holds {name}, which"):
        NEW.save_pretrained(with_extras, sources["1GB"], overwrite=True)
    assert contents(with_extras) == before


def test_without_a_list_only_weights_that_we_signed_are_removed(tmp_path, sources):
    OLD.save_pretrained(tmp_path / "ours", sources["60KB"])
    (tmp_path / "ours" / "kv_cache_files.json").unlink()
    NEW.save_pretrained(tmp_path / "ours", sources["1GB"], overwrite=True)
    assert [path.name for path in (tmp_path / "ours").glob("*.safetensors*")] == ["model.safetensors"]
    with pytest.raises(ValueError, match="holds model-00001"):
        NEW.save_pretrained(shutil.copytree(sources["60KB"], tmp_path / "theirs"), sources["1GB"], overwrite=True)


def test_a_list_cannot_name_files_outside_its_folder(tmp_path, sources):
    OLD.save_pretrained(out := tmp_path / "out", sources["1GB"])
    add(tmp_path, "thesis.txt")
    (out / "link").symlink_to(tmp_path)
    names = ("../thesis.txt", str(tmp_path / "thesis.txt"), "link/thesis.txt")
    write_json(out / "kv_cache_files.json", {"sha256": dict.fromkeys(names, hashlib.sha256(b"mine").hexdigest())})
    NEW.save_pretrained(out, sources["1GB"], overwrite=True)
    assert (tmp_path / "thesis.txt").exists()


@pytest.mark.parametrize("next_output", ["out", "other"])
def test_the_next_write_clears_all_that_a_killed_one_had_saved_of_a_model(tmp_path, monkeypatch, next_output):
    def snapshot(*_):
        shutil.copytree(tmp_path / "running", tmp_path / "killed")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing, "save_file", snapshot)
        NEW.save_pretrained(tmp_path / "running" / "out", tiny_model())
    assert list((tmp_path / "killed").rglob("model.safetensors"))  # It is there, and not in the system's folder.
    (tmp_path / "killed" / "out").mkdir()
    NEW.save_pretrained(tmp_path / "killed" / next_output)
    assert [path.name for path in (tmp_path / "killed").rglob("*") if path.is_file()] == ["kv_cache_config.json"]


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
