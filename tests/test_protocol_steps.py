"""The kernels' own protocol code, compiled for the host."""

import shutil
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_protocol_steps_on_the_host(tmp_path):
    program = tmp_path / "protocol_steps"
    flags = ["-std=c++17", "-O1", "-Wall", "-Werror", "-I", TESTS.parent / "csrc"]
    subprocess.run(["c++", *flags, TESTS / "protocol_steps.cpp", "-o", program], check=True)
    assert subprocess.run([program]).returncode == 0
