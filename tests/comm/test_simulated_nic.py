"""Both modes with ranks as streams, over a simulated NIC that reorders. `make stress` runs longer."""

import subprocess
import sys

import pytest

from ..harness.commands import ROOT
from ..harness.stress import with_hooks_swapped


@pytest.mark.gpu
@pytest.mark.parametrize("node_size", ["2", "4"])
@pytest.mark.parametrize(
    "program",
    [("stress", "--trips", "300"), ("normal_stress", "--rounds", "1")],
    ids=["low-latency", "normal"],
)
def test_every_value_is_right(program, node_size):
    name, *options = program
    command = [sys.executable, "-m", f"tests.harness.{name}", *options, "--node-size", node_size]
    subprocess.run(command, cwd=ROOT, check=True)


def test_only_hooks_change_places():
    assert with_hooks_swapped([0, 1, 0, 1, 1, 0, 0, 1, 0, 1]) == [0, 1, 1, 0, 1, 0, 1, 0, 0, 1]
    assert with_hooks_swapped([0] * 5 + [1] * 5) == [0] * 5 + [1] * 5
