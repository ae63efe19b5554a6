"""Builds this platform's wheels into wheelhouse/, with the settings in pyproject.toml. It needs the extra `wheels`."""

import argparse
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEELHOUSE = ROOT / "wheelhouse"


def build_here() -> None:
    """cibuildwheel's steps without its container, so the wheel may need a C library as new as this machine's."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
    path = os.pathsep.join([os.environ["PATH"], sysconfig.get_path("scripts")])
    environment = os.environ | settings["environment"] | {"PATH": path}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], env=environment, check=True)
        [wheel] = Path(folder).glob("*.whl")
        repair = shlex.split(settings["linux"]["repair-wheel-command"])
        subprocess.run([word.format(dest_dir=WHEELHOUSE, wheel=wheel) for word in repair], env=environment, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--here", action="store_true", help="on Linux without Docker: one wheel, for this Python")
    if parser.parse_args().here:
        build_here()
    else:
        sys.exit(subprocess.call([sys.executable, "-m", "cibuildwheel", "--output-dir", WHEELHOUSE], cwd=ROOT))
