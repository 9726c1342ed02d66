"""Compiles the low-latency kernels and their launchers for the host, as a Python module."""

import importlib.util
import re
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

from ..edits import BETWEEN_RANKS, FLAG_CHECKS, OVER_A_NETWORK, WITHIN_A_GPU, EditedSources

HERE = Path(__file__).parent
NETWORK_FILES = (
    "comm/nvshmem_link.cuh",
    "internode_ll/network_protocol.h",
    "internode_ll/message_part.cuh",
    "internode_ll/message_routing.cuh",
    "internode_ll/packing.cuh",
    "internode_ll/put_dispatch.cuh",
    "internode_ll/put_combine.cuh",
    "internode_ll/node_credits.cuh",
    "internode_ll/node_sums.cuh",
    "internode_ll/peer_waiter.cuh",
    "internode_ll/put_bundles.cuh",
    "internode_ll/forwarder.cuh",
    "internode_ll/wanted_tokens.cuh",
)
SOURCES = EditedSources(
    (
        "internode_ll/handshake.cuh",
        "internode_ll/arrival.cuh",
        "internode_ll/protocol.h",
        "comm/peer_link.cuh",
        "internode_ll/flags.cuh",
        *NETWORK_FILES,
    ),
    BETWEEN_RANKS | WITHIN_A_GPU | FLAG_CHECKS | OVER_A_NETWORK,
)


def _for_the_host(text):
    text = re.sub(r"#include <(cuda|cooperative)\w*\.h>", "", text)
    text = re.sub(r"#include <device/nvshmem\w*\.h>", '#include "nvshmem.h"', text)
    text = re.sub(
        r"extern __shared__ (\w+) (\w+)\[\];",
        r'auto* \2 = static_cast<\1*>(streams::shared_variable("\2", 0));',
        text,
    )
    return re.sub(
        r"__shared__ (\w+) (\w+)(\[\w+\]|);",
        r'auto& \2 = *static_cast<\1(*)\3>(streams::shared_variable("\2", sizeof(\1\3)));',
        text,
    )


def build(folder):
    """Returns the module of module.cpp."""
    copy = SOURCES.copy_to(folder / "csrc")
    for path in [*copy.glob("internode_ll/*"), *copy.glob("common/*"), *copy.glob("comm/*")]:
        path.write_text(_for_the_host(path.read_text()))

    folders = (HERE, HERE.parent, copy, pybind11.get_include(), sysconfig.get_path("include"))
    # A fortified longjmp refuses to switch stacks.
    common = [
        "g++",
        "-std=c++17",
        "-fPIC",
        "-fvisibility=hidden",
        "-fno-strict-aliasing",
        "-U_FORTIFY_SOURCE",
    ]
    common += [f"-I{each}" for each in folders]
    for_kernels = ["-include", HERE / "toolkit.h", "-include", HERE / "common/ptx.cuh"]
    # Of two copies of an inline function the linker takes the first, so the instrumented file comes last.
    flags = {
        "../happens_before": ["-O3"],
        "streams": ["-O2"],
        "nic": ["-O1"],
        "module": ["-O0", *for_kernels],
        "kernels": ["-O1", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", *for_kernels],
    }
    objects = [folder / f"{Path(name).name}.o" for name in flags]
    commands = [
        [*common, *flags[name], "-c", HERE / f"{name}.cpp", "-o", out]
        for name, out in zip(flags, objects, strict=True)
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(subprocess.check_call, reversed(commands)))
    library = folder / "emulated_kernels.so"
    subprocess.check_call(["g++", "-shared", "-Wl,-Bsymbolic", *objects, "-o", library])
    spec = importlib.util.spec_from_file_location(library.stem, library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
