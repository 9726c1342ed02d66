"""Programs written for DeepEP, run unedited beside a package that is installed under its name."""

import os
import subprocess
import sys

import pytest

LAUNCHER = ["-m", "ll_ep", "run"]
OTHER_DEEP_EP = "class Buffer: ...\n"
SAY_WHOSE = "import deep_ep; print(deep_ep.Buffer.__module__)"

ROUND_TRIP = """
import os, sys, torch, torch.distributed as dist
import deep_ep
from deep_ep.buffer import Buffer
from deep_ep.buffers import elastic, ep, legacy
from deep_ep.utils import EventHandle
from deep_ep.utils.event import EventOverlap

dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(os.environ["RANK"]), world_size=2)
nbytes = deep_ep.Buffer.get_low_latency_rdma_size_hint(4, 128, 2, 2)
config = deep_ep.Config(2)
buffer = Buffer(dist.group.WORLD, config.get_nvl_buffer_size_hint(256, 2), nbytes, low_latency_mode=True)
x = torch.full((1, 128), 1.0 + dist.get_rank(), dtype=torch.bfloat16)
ids = torch.tensor([[0, 1]], dtype=deep_ep.topk_idx_t)
rows, _, handle, event, _ = buffer.low_latency_dispatch(x, ids, 4, 2, use_fp8=False)
out, _, _ = buffer.low_latency_combine(rows, ids, torch.ones(1, 2), handle)
assert isinstance(event, EventOverlap)
per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 2, EventOverlap(EventHandle()))
rows, _, _, _, handle, _ = buffer.dispatch(x, None, per_rank, per_node, in_rank, per_expert, config=config)
assert torch.equal(buffer.combine(rows, handle, config=config)[0], out)
assert (elastic.ElasticBuffer, ep.EPBuffer) == (deep_ep.ElasticBuffer, deep_ep.EPBuffer) and legacy.Buffer
os.write(1, f"{out.unique().item()}\\n".encode())
dist.destroy_process_group()
"""

SPAWNER = f"""
import multiprocessing, subprocess, sys

def say_whose():
    {SAY_WHOSE}

if __name__ == "__main__":
    import ll_ep
    ll_ep.install_as_deep_ep()
    say_whose()
    ll_ep.install_as_deep_ep()
    child = multiprocessing.get_context("spawn").Process(target=say_whose)
    child.start()
    child.join()
    subprocess.run([sys.executable, "-c", {SAY_WHOSE!r}])
"""


@pytest.fixture
def installed(tmp_path):
    package = tmp_path / "site" / "deep_ep"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(OTHER_DEEP_EP)
    return package


@pytest.fixture
def python(tmp_path, installed):
    def run(*arguments, program=None, **variables):
        if program is not None:
            (tmp_path / "program.py").write_text(program)
        path = os.pathsep.join(filter(None, [str(installed.parent), os.environ.get("PYTHONPATH")]))
        local = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        environment = {**os.environ, **local, **variables}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_the_call_reaches_this_process_and_its_children_and_no_other(python, installed):
    done = python("program.py", program=SPAWNER)
    assert done.stdout.split() == ["ll_ep.api.buffer"] * 3, done.stderr
    assert (installed / "__init__.py").read_text() == OTHER_DEEP_EP
    assert python("-c", f"import ll_ep; {SAY_WHOSE}").stdout.split() == ["deep_ep"]


def test_the_call_is_refused_once_deep_ep_is_imported(python, installed):
    done = python("-c", "import deep_ep, ll_ep; ll_ep.install_as_deep_ep()")
    assert f"RuntimeError: deep_ep is already imported, from {installed}" in done.stderr


@pytest.mark.parametrize("name", [["program.py"], ["-m", "program"]])
def test_the_launcher_passes_on_arguments_and_exit_status(python, name):
    program = f"{SAY_WHOSE}; import sys; print(__name__, *sys.argv[1:]); sys.exit(7)"
    done = python(*LAUNCHER, *name, "-m", "--help", "--", "x", program=program)
    assert done.stdout.split() == ["ll_ep.api.buffer", "__main__", "-m", "--help", "--", "x"], done.stderr
    assert done.returncode == 7


def test_the_launcher_finds_a_command_on_the_path(python, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    (tools / "serve").write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{SAY_WHOSE}; print(\'$1\')"\n')
    (tools / "serve").chmod(0o755)
    done = python(*LAUNCHER, "serve", "--port", PATH=str(tools))
    assert done.stdout.split() == ["ll_ep.api.buffer", "--port"], done.stderr


def test_torchrun_workers_round_trip(python, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = python(*LAUNCHER, *torchrun, "program.py", tmp_path / "store", program=ROUND_TRIP)
    assert sorted(done.stdout.split()) == ["2.0", "4.0"], done.stderr
    assert done.returncode == 0


@pytest.mark.parametrize(("arguments", "message"), [([], "name a script"), (["lost.py"], "does not exist")])
def test_the_launcher_needs_a_program(python, arguments, message):
    done = python(*LAUNCHER, *arguments)
    assert done.returncode == 2
    assert message in done.stderr


def test_the_launcher_refuses_a_deep_ep_beside_the_program(python, tmp_path):
    (tmp_path / "deep_ep.py").write_text(OTHER_DEEP_EP)
    assert "would be imported instead of ll_ep" in python(*LAUNCHER, "program.py", program=SAY_WHOSE).stderr
    assert python(*LAUNCHER, "program.py", PYTHONSAFEPATH="1").stdout.split() == ["ll_ep.api.buffer"]
