"""Builds the CPU kernels. Everything else is in setup.cfg."""

import os
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")  # Free-threaded Python has none.
USES_MINGW = sys.platform == "win32" and shutil.which("gcc") is not None  # MSVC lacks the vector types that we use.


class BuildWithOpenMPIfPresent(build_ext):
    def build_extensions(self) -> None:
        """Each instruction set's file takes many seconds, and setuptools would compile them one after another."""
        compile_files = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_files([source], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        try:
            super().build_extension(extension)
        except CCompilerError:
            if "-fopenmp" not in extension.extra_link_args:
                raise
            extension.extra_compile_args.remove("-fopenmp")  # The kernels then run on threads of their own.
            extension.extra_link_args.remove("-fopenmp")
            super().build_extension(extension)


def kernels(package: str) -> Extension:
    """The module `_kernels` of a package, from the C files in its folder."""
    # OpenMP lets the kernels run on torch's threads, but only on Linux is torch's runtime the compiler's.
    threads = ["-pthread", "-fopenmp"] if sys.platform == "linux" else ["-pthread"]
    extension = Extension(
        f"{package}._kernels",
        sources=sorted(path.as_posix() for path in Path(*package.split(".")).glob("*.c")),
        depends=sorted(path.as_posix() for path in Path("hf_quant_cache").rglob("*.h")),
        # Fused multiply-adds would change the codes; the kernels ask for them where they may.
        extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-Wno-psabi", *threads],
        extra_link_args=[*threads],
        libraries=["m"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if HAS_STABLE_ABI else [],
        py_limited_api=HAS_STABLE_ABI,
        # Without a compiler the package installs, and warns when it first runs in plain torch. A wheel must not.
        optional=not os.environ.get("HF_QUANT_CACHE_REQUIRE_KERNELS"),
    )
    if USES_MINGW:
        extension.extra_compile_args += ["-DMS_WIN64", "-Wa,-muse-unaligned-vector-move"]  # Its stack is not aligned.
        extension.extra_link_args += ["-static"]
        extension.libraries += ["python3"] if HAS_STABLE_ABI else []  # Ahead of one version's, which setuptools adds.
    return extension


setup(
    ext_modules=[kernels("hf_quant_cache.ops.cpu"), kernels("hf_quant_cache.linears.cpu")],
    cmdclass={"build_ext": BuildWithOpenMPIfPresent},
    options={
        "bdist_wheel": {"py_limited_api": "cp311"} if HAS_STABLE_ABI else {},
        "build_ext": {"compiler": "mingw32"} if USES_MINGW else {},
    },
)
