"""Output appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


def check_writable(target: Path, overwrite: bool) -> None:
    """An empty folder counts as free."""
    if not overwrite and target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ValueError(f"{target} already exists. To replace it, pass `overwrite=True` (`--overwrite`).")
    inside = [target] if target.is_dir() else []
    nearest = next(folder for folder in (*inside, *target.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"Cannot write {target}: {nearest} is not a folder that you may write to.")


@contextmanager
def staged(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a path at which to build a file or a folder. It takes the place of `target` if the block succeeds."""
    check_writable(target, overwrite)
    # An existing folder stays and its contents change: it may be a mount point, or someone's working folder.
    is_folder = target.is_dir()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=target if is_folder else target.parent) as name:
        scratch = Path(name)
        new, old = scratch / f"new{target.suffix}", scratch / "old"
        yield new
        if not is_folder:
            check_writable(target, overwrite)
            new.replace(target)
            return
        old.mkdir()
        moves = [(path, old / path.name) for path in target.iterdir() if path.name != scratch.name]
        if moves:
            check_writable(target, overwrite)
        with ExitStack() as undo:
            for origin, destination in moves + [(path, target / path.name) for path in new.iterdir()]:
                origin.rename(destination)
                undo.callback(destination.rename, origin)
            undo.pop_all()
