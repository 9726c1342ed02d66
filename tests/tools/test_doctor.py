"""`ll-ep doctor`."""

import json
import os
import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest import mock

import pytest
import torch

from ll_ep import Buffer
from ll_ep.comm.nvshmem import installation, nics
from ll_ep.tools.doctor import Options, hardware, links, run_doctor, software
from ll_ep.tools.doctor.findings import spans
from ll_ep.tools.doctor.pairs import check_round_trips
from ll_ep.tools.world import World

from ..harness import normal_trips
from ..harness.commands import ROOT, as_rank, finish, free_port, start
from ..harness.ranks import on_ranks
from ..harness.trips import Case


def findings_of(process, status):
    """By check. A check that differs between ranks gives its last finding."""
    report = json.loads(finish(process, status)[0])
    assert report["ok"] is (status == 0)
    assert all(finding["remedy"] for finding in report["findings"] if finding["status"] != "ok")
    return {finding["check"]: finding for finding in report["findings"]}


def test_under_torchrun_one_rank_reports():
    printed = finish(start("doctor", "--device", "cpu", torchrun=2))[0]
    assert printed.count("2 joined, on 1 machine") == 1
    assert "the torch backend: the device is the CPU" in printed
    assert re.search(r"ok +round trip +right to and from each of 2", printed)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "reason"), [([], "can map"), (["--ranks-per-node", 1], "NVSHMEM between")]
)
def test_a_healthy_gpu(options, reason):
    found = findings_of(start("doctor", "--json", "--ranks", 2, *options), status=0)
    assert torch.cuda.get_device_name() in found["GPU"]["detail"]
    assert f"sm_{torch.cuda.get_device_capability()[0]}" in found["kernels"]["detail"]
    assert re.match(r"\d+\.\d+\.\d+ in ", found["NVSHMEM"]["detail"])
    assert reason in found["backend"]["detail"]
    assert found["round trip"]["ranks"] == [0, 1]


@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_missing_kernels_are_named(has_gpu, tmp_path):
    """.ci/check-wheels does the same with a real install that had no nvcc."""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ll_ep.native._kernels'] = None")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    hidden = {} if has_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    command = start("doctor", "--json", "--device", "cuda", "--ranks", 1, PYTHONPATH=path, **hidden)
    found = findings_of(command, status=1)
    assert found["GPU"]["status"] == ("ok" if has_gpu else "fail")
    assert found["kernels"]["status"] == "fail"
    assert "no nvcc was found" in found["kernels"]["detail"]
    assert "--force-reinstall" in found["kernels"]["remedy"]


@pytest.mark.parametrize("broken", ["_comm", "_kernels", "_normal_kernels", "_permute_kernels"])
def test_every_module_of_kernels_is_loaded(broken, tmp_path, monkeypatch):
    for name in software.KERNEL_MODULES:
        module = ModuleType(name)
        module.__spec__, module.ARCHITECTURES = ModuleSpec(name, None), [900]
        monkeypatch.setitem(sys.modules, name, module)
    assert software.check_kernels((9, 0), "warn").status == "ok"
    monkeypatch.delitem(sys.modules, f"ll_ep.native.{broken}")
    (tmp_path / f"{broken}.so").write_text("no library")
    monkeypatch.setattr("ll_ep.native.__path__", [str(tmp_path)])
    finding = software.check_kernels((9, 0), "warn")
    assert finding.status == "fail" and f"{broken}.so" in finding.detail


def test_missing_nvshmem_fails_only_where_it_is_needed(monkeypatch):
    def find_nothing(name):
        raise installation.pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(installation.pathfinder, "load_nvidia_dynamic_lib", find_nothing)
    installation.find_installation.cache_clear()
    for is_needed, status in ((True, "fail"), (False, "warn")):
        finding = software.check_nvshmem(is_needed)
        assert (finding.status, finding.detail) == (status, "NVSHMEM is not installed")
        assert "nvshmem-cu13" in finding.remedy


def test_a_gpu_that_cannot_be_opened_is_a_finding(tmp_path, monkeypatch, capsys):
    def refuse(world, device_type):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable\nadvice")

    monkeypatch.setattr(World, "take_device", refuse)
    assert run_doctor(Options(None, None, 10, as_json=False), World(0, 1, 0, tmp_path / "store")) == 1
    assert re.search(r"FAIL +GPU .* busy or unavailable\n +-> Look in nvidia-smi", capsys.readouterr().out)


def test_ranks_that_never_join_are_named():
    """In one world ranks 1 and 3 are missing. In another rank 0 is, which would serve the store."""
    port, command = free_port(), ["doctor", "--json", "--device", "cpu", "--timeout"]
    first, third = [start(*command, 10, **as_rank(rank, 4, port)) for rank in (0, 2)]
    orphan = start(*command, 1, **as_rank(1, 2, free_port()))
    assert "ranks 1, 3 did not join within 10 s" in findings_of(first, status=1)["ranks"]["detail"]
    assert not finish(third, status=1)[0]
    assert "no rank 0 serves at 127.0.0.1" in findings_of(orphan, status=1)["ranks"]["detail"]


@on_ranks(4)
def test_one_wrong_value_names_its_pair(rank):
    buffer = rank.buffer(Case(hidden=1024, experts=4, topk=1))
    assert check_round_trips(buffer).status == "ok"
    dispatch = buffer.low_latency_dispatch

    def with_a_flipped_bit(*arguments, **options):
        rows, *others = dispatch(*arguments, **options)
        if rank.index == 2:
            rows.view(torch.int16)[0, 1, 777] ^= 1
        return rows, *others

    buffer.low_latency_dispatch = with_a_flipped_bit
    finding = check_round_trips(buffer)
    wrong = {1: "wrong rows from rank 2 in combine", 2: "wrong rows from rank 1 in dispatch"}.get(rank.index)
    assert finding[1:3] == ("fail", wrong) if wrong else finding.status == "ok"


@pytest.mark.parametrize(
    ("gpu", "status"),
    [((8, 9), "ok"), ((10, 3), "ok"), ((9, 0), "fail"), ((7, 5), "fail"), ((12, 0), "warn")],
)
def test_the_built_architectures_are_compared_with_the_gpu(gpu, status):
    assert software.judge_architectures([(8, 0), (10, 0)], gpu).status == status


@pytest.fixture
def add_port(tmp_path, monkeypatch):
    monkeypatch.setattr(nics, "DEVICE_CLASSES", tmp_path)

    def add(device, state, link_layer):
        (port := tmp_path / "infiniband" / device / "ports" / "1").mkdir(parents=True)
        for name, text in {"state": state, "link_layer": link_layer, "rate": "400 Gb/sec (4X NDR)"}.items():
            (port / name).write_text(text + "\n")

    return add


@pytest.mark.parametrize(("state", "status"), [("4: ACTIVE", "ok"), ("1: DOWN", "fail")])
def test_a_nic_s_ports_are_listed(state, status, add_port):
    add_port("mlx5_0", state, "InfiniBand")
    assert hardware.check_nics(True)[1:3] == (status, f"mlx5_0:1 InfiniBand 400 Gb/sec (4X NDR) {state[3:]}")


@pytest.mark.parametrize(
    ("version", "infiniband", "transport"),
    [("3.4.5", "1: DOWN", "ibrc"), ("3.4.5", "4: ACTIVE", "IBGDA"), ("3.10.0", "1: DOWN", "IBGDA")],
)
def test_ibgda_is_not_asked_of_an_nvshmem_that_fails_with_it_on_roce(
    version, infiniband, transport, add_port, monkeypatch
):
    add_port("mlx5_0", "4: ACTIVE", "Ethernet")
    add_port("mlx5_1", infiniband, "InfiniBand")
    monkeypatch.setattr(software.library, "version", lambda: version)
    monkeypatch.setattr(installation, "find_installation", mock.Mock())
    finding = software.check_nvshmem(True)
    assert f"asked for transport {transport}" in finding.detail
    assert finding.status == ("ok" if transport == "IBGDA" else "warn")


def test_a_soak_sends_rows_between_nodes_in_both_modes():
    options = "--json", "--device", "cpu", "--ranks", 3, "--ranks-per-node", 1, "--soak", 2
    found = findings_of(start("doctor", *options), status=0)
    assert re.match(r"right both ways between every pair of nodes, .* GB/s", found["normal mode"]["detail"])
    assert "µs" in found["latency"]["detail"] and "low-latency round trips" in found["soak"]["detail"]


@on_ranks(4, only=["cpu", "cuda"])
@pytest.mark.parametrize("call", ["dispatch", "combine"])
def test_one_wrong_value_in_normal_mode_names_its_pair(rank, call):
    case = normal_trips.Case(hidden=links.HIDDEN, config=Buffer.get_dispatch_config(4))
    buffer = normal_trips.normal_buffer(rank, case, 1 << 26, ranks_per_node=rank.ranks_per_node)
    right = getattr(buffer, call)

    def with_a_flipped_bit(*arguments, **options):
        rows, *others = right(*arguments, **options)
        rows.view(torch.int16)[5, 777] ^= rank.index == 2
        return rows, *others

    setattr(buffer, call, with_a_flipped_bit)
    transfer, distance = links.send_to_each_node(buffer, 0)[0], rank.ranks_per_node or 1
    source = (2 + (distance if call == "combine" else -distance)) % 4
    finding = links.judge_transfers([transfer], 4)
    wrong = "fail", f"wrong rows in {call} from rank {source} to rank 2"
    assert finding[1:3] == wrong if rank.index == 2 else finding.status == "ok"


def test_a_slow_pair_of_nodes_is_named():
    transfers = [links.Transfer(source, (source + 2) % 4, 40.0, "") for source in range(4)]
    assert links.judge_transfers(transfers, 2).status == "ok"
    transfers[3] = transfers[3]._replace(gb_per_s=11.0)
    finding = links.judge_transfers(transfers, 2)
    assert finding.status == "warn" and finding.detail.endswith("from rank 3 to rank 1 (node 1 to node 0)")


@pytest.mark.parametrize("engine", software.ENGINES)
def test_engines_are_held_to_their_plugin_s_version(engine, monkeypatch):
    source = "".join(path.read_text() for path in (ROOT / "integrations" / engine).rglob("*.py"))
    *older, supported = re.findall(r"[\d.]+", re.search(r'SUPPORTED_VERSIONS = "(.*)"', source)[1])

    def status_with(version):
        monkeypatch.setattr(software, "version_of", {engine: version}.get)
        return [finding.status for finding in software.check_engines()]

    assert all(status_with(f"{version}+cu130") == ["ok"] for version in (*older, supported))
    assert status_with(f"{supported}9") == ["warn"]
    monkeypatch.setenv(f"{engine.upper()}_PLUGINS", "other")
    assert status_with(supported) == ["warn"]


def test_ranks_are_listed_in_spans():
    assert (spans([4]), spans([6, 0, 1, 2, 3])) == ("rank 4", "ranks 0-3, 6")
