"""Builds the CPU kernels. Everything else is in setup.cfg."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCES = Path("hf_quant_cache/ops/cpu")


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
        except CCompilerError:  # Apple's Clang has no OpenMP; one thread is still far faster than plain torch.
            extension.extra_compile_args.remove("-fopenmp")
            extension.extra_link_args.remove("-fopenmp")
            super().build_extension(extension)


kernels = Extension(
    "hf_quant_cache.ops.cpu._kernels",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    # Fused multiply-adds would change the codes; the kernels ask for them where they may.
    extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-Wno-psabi", "-fopenmp"],
    extra_link_args=["-fopenmp"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,  # Without a compiler the package installs, and warns when it first runs in plain torch.
)

setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": BuildWithOpenMPIfPresent},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
