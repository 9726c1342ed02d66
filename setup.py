"""Builds the kernels where there is an nvcc. Everything else is in pyproject.toml."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

SOURCES = Path("csrc")
MODULES = {"comm": "_comm", "internode_ll": "_kernels"}


def find_nvcc() -> str | None:
    """The nvcc under CUDA_HOME if that is set, or else on the PATH, or else in the usual place."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def architecture_flags(nvcc: str) -> list[str]:
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    asked = re.findall(r"\d+", os.environ.get("LL_EP_CUDA_ARCHS", "").replace(".", ""))
    chosen = sorted(asked or [arch for arch in ("80", "90", "100") if f"sm_{arch}" in known], key=int)
    machine_code = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in chosen]
    # PTX of the newest, for GPUs that come later.
    return [*machine_code, f"-gencode=arch=compute_{chosen[-1]},code=compute_{chosen[-1]}"]


class BuildWithNvcc(build_ext):
    """nvcc compiles and links it all, since only it knows where its headers and static runtime are."""

    def build_extension(self, ext: Extension) -> None:
        assert NVCC is not None
        includes = [f"-I{folder}" for folder in [SOURCES, *ext.include_dirs, *self.include_dirs]]
        flags = [
            "-std=c++17",
            "-O3",
            "-DNDEBUG",
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            *architecture_flags(NVCC),
        ]
        objects = {source: Path(self.build_temp, source).with_suffix(".o") for source in ext.sources}
        target = Path(self.get_ext_fullpath(ext.name))
        for path in [*objects.values(), target]:
            path.parent.mkdir(parents=True, exist_ok=True)
        commands = [[NVCC, *flags, *includes, "-c", source, "-o", path] for source, path in objects.items()]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(subprocess.check_call, commands))
        subprocess.check_call([NVCC, *flags, "-shared", *objects.values(), "-o", target])


class BuildWithSources(build_py):
    """The kernels that call NVSHMEM are compiled where they run, so a wheel carries the sources."""

    def run(self) -> None:
        super().run()
        if NVCC and not self.editable_mode:
            shutil.copytree(SOURCES, Path(self.build_lib, "ll_ep", SOURCES), dirs_exist_ok=True)


def extension(folder: Path) -> Extension:
    """A folder with a binding is a module. Its *.nvshmem.cu are compiled where NVSHMEM is installed."""
    sources = [path for path in sorted(folder.glob("*.c[up]*")) if path.suffixes in ([".cpp"], [".cu"])]
    return Pybind11Extension(
        f"ll_ep.native.{MODULES.get(folder.name, f'_{folder.name}_kernels')}", list(map(str, sources))
    )


NVCC = find_nvcc()
setup(
    ext_modules=[extension(path.parent) for path in sorted(SOURCES.glob("*/binding.cpp"))] if NVCC else [],
    cmdclass={"build_ext": BuildWithNvcc, "build_py": BuildWithSources},
)
