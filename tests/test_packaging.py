"""The package as users install it, away from the checkout.

Where Debian's ccache is installed, the builds share their object files, which take most of a minute to compile.
"""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

from .calibration.subjects import saved_model

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run(*command, cwd, **variables):
    variables.setdefault("PATH", os.pathsep.join(["/usr/lib/ccache", os.environ["PATH"]]))
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def source(tmp_path):
    """A repository of the working tree's files, with nothing built."""
    folder = tmp_path / "source"
    for name in ("hf_quant_cache", "hf_quant_cache_flags", "scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.cfg", "setup.py"):
        shutil.copy(ROOT / name, folder)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
        run("git", *command, cwd=folder)
    return folder


def install_and_generate(requirement, folder, **variables):
    site = folder / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement, cwd=folder, **variables)
    assert (site / "hf_quant_cache/py.typed").exists()
    # An editable install of the checkout would supply whatever this one lacks.
    script = (
        "import atexit, runpy, sys; sys.modules['triton'] = None;"
        "atexit.register(lambda: print(*{line.split()[-1] for line in open('/proc/self/maps') if 'gomp' in line}));"
        "sys.meta_path = [f for f in sys.meta_path if 'editable' not in repr(f).lower()];"
        f"import hf_quant_cache; assert hf_quant_cache.__file__.startswith({str(site)!r});"
        f"runpy.run_path({str(site / 'bin/hf-quant-cache')!r}, run_name='__main__')"
    )
    arguments = ["generate", saved_model(folder / "model"), "w1 w2 w3", "--max-new-tokens", "8", "--device", "cpu"]
    paths = os.pathsep.join(map(str, (site, ROOT / "tests/bench/startup")))
    return run(sys.executable, "-c", script, *arguments, cwd=folder, PYTHONPATH=paths, **variables)


def test_the_scripts_wheel_needs_no_compiler_and_shares_torchs_threads(source, tmp_path):
    run(sys.executable, "scripts/wheels.py", "--here", cwd=source)
    [wheel] = source.glob("wheelhouse/*-cp311-abi3-manylinux*.whl")
    output = install_and_generate(wheel, tmp_path, PATH="").stdout
    [installed] = metadata.distributions(name="hf-quant-cache", path=[str(tmp_path / "site")])
    assert not [each for each in installed.requires if "triton" in each]  # PyPI's would overwrite ROCm's.
    assert {file.parent for file in installed.files if file.suffix == ".so"} == {
        file.parent.relative_to(source) for file in source.glob("hf_quant_cache/**/*.c")
    }
    assert "kernel: cpu, fused" in output
    [openmp] = output.splitlines()[-1].split()
    assert openmp.startswith(str(Path(torch.__file__).resolve().parent))


def test_the_script_makes_no_wheel_without_kernels(source, tmp_path):
    with pytest.raises(AssertionError, match="no-such-compiler"):
        run(sys.executable, "scripts/wheels.py", "--here", cwd=source, CC=str(tmp_path / "no-such-compiler"))
    assert not list(source.glob("wheelhouse/*"))


def test_an_install_from_a_git_url_runs_on_the_native_kernel(source, tmp_path):
    assert "kernel: cpu, fused" in install_and_generate(f"git+{source.as_uri()}", tmp_path).stdout


def test_without_a_compiler_it_runs_in_plain_torch_and_warns_once(source, tmp_path):
    done = install_and_generate(source, tmp_path, CC=str(tmp_path / "no-such-compiler"))
    assert "kernel: reference, fused" in done.stdout
    assert done.stderr.count("Reinstall with GCC or Clang") == 1
