"""The kernels' own protocol code, compiled for the host."""

import shutil
import subprocess
from pathlib import Path

import pytest

CHECKER = Path(__file__).parent
pytestmark = pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")

# A letter per kernel, as in kernels.h. Each program reuses every slot of its kinds twice.
PROGRAMS = {
    "one in flight": "DdCc" * 6,
    "two dispatches, never combined": "DDdd" * 3,
    "hooks in reverse": "DDed" * 3,
    "always two pending": "DDdDdDdDdDdd",
    "two micro-batches": "DDdCdCcDcDdCdCcDcDdCdCcc",
    "hooks that are never run": "DxDxDxDdDxDd",
}


def build(source, folder):
    flags = ["-std=c++17", "-O2", "-Wall", "-Werror", "-Wno-unknown-pragmas"]
    includes = ["-I", CHECKER, "-I", CHECKER.parents[1] / "csrc"]
    subprocess.run(["c++", *flags, *includes, CHECKER / source, "-o", folder / "program"], check=True)
    return folder / "program"


@pytest.fixture(scope="module")
def explore(tmp_path_factory):
    checker = build("main.cpp", tmp_path_factory.mktemp("checker"))
    return lambda *arguments: subprocess.run([checker, *arguments], capture_output=True, text=True).stdout


def test_each_step_alone(tmp_path):
    assert subprocess.run([build("protocol_steps.cpp", tmp_path)]).returncode == 0


# A letter per rank names its node.
@pytest.mark.parametrize("nodes", ["aa", "ab", "aaa", "aab", "abc"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_interleaving_goes_wrong(explore, name, nodes):
    assert explore("low-latency", PROGRAMS[name], nodes).startswith("safe in")


OVERWRITTEN, STALE = "an unread payload was overwritten", "a stale payload was read"
REUSED = "a source was reused while in flight"


@pytest.mark.parametrize(
    ("fault", "nodes", "violations"),
    [
        ("no-credit", "aa", [OVERWRITTEN]),
        ("no-credit", "ab", [OVERWRITTEN, REUSED]),
        *(("flag-before-payload", nodes, [STALE]) for nodes in ("aa", "ab")),
        ("flag-not-awaited", "aa", [STALE]),
        *(("one-slot", nodes, [OVERWRITTEN]) for nodes in ("aa", "ab")),
        *(("host-chosen-slot", nodes, [OVERWRITTEN]) for nodes in ("aa", "ab")),
        *(("clear-other-half", nodes, ["deadlock"]) for nodes in ("aa", "ab")),
        ("no-credit-returned-while-waiting", "aa", ["deadlock"]),
        ("credit-returned-to-the-awaited-only", "aaa", ["deadlock"]),
        ("repeated-credits", "ab", ["deadlock"]),
        ("one-stage", "ab", [REUSED]),
        ("rounds-do-not-wait", "ab", [REUSED]),
    ],
)
def test_the_checker_finds_a_seeded_fault(explore, fault, nodes, violations):
    program = PROGRAMS["two dispatches, never combined"]
    assert explore("low-latency", program, nodes, fault).strip() in violations


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_the_checker_finds_a_call_that_is_dropped_before_it_has_arrived(explore, nodes):
    verdict = explore("low-latency", PROGRAMS["hooks that are never run"], nodes, "dropped-before-it-arrived")
    assert verdict.strip() in (OVERWRITTEN, STALE)


# Three numbers per call, as in checker/rings.h. The long ones go round each ring three times or more.
ONE_WAY, BOTH_WAYS = "25 0 2  0 13 1  13 0 1  25 0 2", "6 5 1  0 0 2  5 1 1"


@pytest.mark.parametrize(
    ("program", "nodes"),
    [
        *((ONE_WAY, nodes) for nodes in ("aa", "ab")),
        *((BOTH_WAYS, nodes) for nodes in ("aa", "ab", "aaa", "abc")),
    ],
)
def test_no_interleaving_of_the_rings_goes_wrong(explore, program, nodes):
    assert explore("rings", program, nodes).startswith("safe in")


@pytest.mark.parametrize(
    ("fault", "nodes", "violations"),
    [
        *(("no-credit", nodes, [OVERWRITTEN, REUSED]) for nodes in ("aa", "ab")),
        *(("flag-before-payload", nodes, [STALE]) for nodes in ("aa", "ab")),
        *(("no-meeting", nodes, [OVERWRITTEN]) for nodes in ("aa", "ab")),
        *(("no-epoch", nodes, [STALE]) for nodes in ("aa", "ab")),
        ("repeated-credits", "ab", ["deadlock"]),
    ],
)
def test_the_checker_finds_a_seeded_fault_in_the_rings(explore, fault, nodes, violations):
    assert explore("rings", "13 0 1  13 0 2", nodes, fault).strip() in violations
