"""The kernels' own protocol code, compiled for the host."""

import shutil
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
pytestmark = pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")

# A letter per kernel, as in checker/kernels.h. Each program reuses every slot of its kinds twice.
PROGRAMS = {
    "one in flight": "DdCc" * 6,
    "two dispatches, never combined": "DDdd" * 3,
    "hooks in reverse": "DDed" * 3,
    "always two pending": "DDdDdDdDdDdd",
    "two micro-batches": "DDdCdCcDcDdCdCcDcDdCdCcc",
}


def build(source, folder):
    flags = ["-std=c++17", "-O2", "-Wall", "-Werror", "-I", TESTS.parent / "csrc"]
    subprocess.run(["c++", *flags, TESTS / source, "-o", folder / "program"], check=True)
    return folder / "program"


@pytest.fixture(scope="module")
def explore(tmp_path_factory):
    checker = build("checker/main.cpp", tmp_path_factory.mktemp("checker"))
    return lambda *arguments: subprocess.run([checker, *arguments], capture_output=True, text=True).stdout


def test_each_step_alone(tmp_path):
    assert subprocess.run([build("protocol_steps.cpp", tmp_path)]).returncode == 0


@pytest.mark.parametrize("ranks", ["2", "3"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_interleaving_goes_wrong(explore, name, ranks):
    assert explore(PROGRAMS[name], ranks).startswith("safe in")


@pytest.mark.parametrize(
    ("fault", "violation"),
    [
        ("no-credit", "an unread payload was overwritten"),
        ("flag-before-payload", "a stale payload was read"),
        ("one-slot", "an unread payload was overwritten"),
        ("host-chosen-slot", "an unread payload was overwritten"),
        ("clear-other-half", "deadlock"),
        ("no-credit-returned-while-waiting", "deadlock"),
    ],
)
def test_the_checker_finds_a_seeded_fault(explore, fault, violation):
    assert explore(PROGRAMS["two dispatches, never combined"], "2", fault).strip() == violation
