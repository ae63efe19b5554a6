"""Output appears whole or not at all, and takes the place of nothing but its own files.

It is built in a scratch folder, as `new`. To enter a folder that exists, the files that it replaces move to `old`,
`new` becomes `ready`, and its files move in. Whenever that is cut short, `_settle` can finish it or take it back.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .files import MODEL_CONFIG

_ANY_SCRATCH = ".staging-"  # Those of older releases can hold a user's files, so they are ignored and left.
_SCRATCH = f"{_ANY_SCRATCH}hf-quant-cache-"
_LOCK = "lock"


def has_files(folder: Path) -> bool:
    return folder.is_dir() and not all(path.name.startswith(_ANY_SCRATCH) for path in folder.iterdir())


def check_writable(target: Path, overwrite: bool) -> None:
    """An empty folder counts as free. What a killed write left is cleared first."""
    inside = [target] if target.is_dir() else []
    nearest = next(folder for folder in (*inside, *target.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"Cannot write {target}: {nearest} is not a folder that you may write to.")
    # A write that was killed before its folder existed left its scratch folder further up.
    for scratch in (each for folder in (nearest, nearest.absolute().parent) for each in folder.glob(f"{_SCRATCH}*")):
        # A live writer holds the lock, and adds to its folder only after taking it.
        is_ours = os.access(scratch, os.R_OK | os.W_OK) and not scratch.is_symlink()
        if is_ours and any(path.name != _LOCK for path in scratch.glob("*")):
            with suppress(Timeout), _settling(scratch):
                pass
    if not overwrite and os.path.lexists(target) and (has_files(target) or not target.is_dir()):
        raise ValueError(f"{target} already exists. To replace it, pass `overwrite=True`.")


@contextmanager
def staged(target: Path, overwrite: bool, stale: Iterable[str] = ()) -> Iterator[Path]:
    """Yields a path at which to build a file or a folder, which becomes `target` if the block succeeds.

    A folder that exists keeps all its files but those of the same names and the `stale` ones, which are read after the
    block. Other paths beside the one yielded are for working files.
    """
    check_writable(target, overwrite)
    # An existing folder stays and its contents change: it may be a mount point, or someone's working folder.
    is_folder = target.is_dir()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=target if is_folder else target.parent))
    with _settling(scratch):
        new, old = scratch / f"new{target.suffix}", scratch / "old"
        yield new
        check_writable(target, overwrite)
        if not is_folder:
            new.replace(target)
            return
        names = _files_in(new)
        for name in names:
            _check_replaceable(target, name)
        names += map(Path, stale)
        # Without its config nothing loads the folder, so that is the first file to leave and the last to arrive.
        for name in sorted(set(names), key=lambda name: name != Path(MODEL_CONFIG)):
            if os.path.lexists(target / name):
                _move(target / name, old / name)
        new.rename(scratch / "ready")


@contextmanager
def _settling(scratch: Path) -> Iterator[None]:
    with FileLock(scratch / _LOCK, blocking=False):
        try:
            yield
        finally:
            _settle(scratch)
    shutil.rmtree(scratch, ignore_errors=True)


def _settle(scratch: Path) -> None:
    """Moves the new files in if the old ones are all out, and the old ones back if not."""
    kept = scratch / "ready" if (scratch / "ready").exists() else scratch / "old"
    for name in sorted(_files_in(kept), key=lambda name: name == Path(MODEL_CONFIG)):
        if not os.path.lexists(scratch.parent / name):  # Someone may have put a file there since.
            _move(kept / name, scratch.parent / name)
    shutil.rmtree(scratch / "old", ignore_errors=True)  # Before `ready`, without which its files would move back.
    shutil.rmtree(scratch, ignore_errors=True)  # Windows keeps the lock file until it is released.


def _check_replaceable(folder: Path, name: Path) -> None:
    if (folder / name).is_dir():
        raise ValueError(f"{folder / name} is a folder, where a file has to go. Move it, or choose another output.")
    for path in (folder / parent for parent in name.parents[:-1]):
        if path.is_symlink() or path.is_file():
            raise ValueError(
                f"{path} is a file or a link, where a folder has to go. Move it, or choose another output."
            )


def _files_in(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]


def _move(origin: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    origin.rename(destination)
