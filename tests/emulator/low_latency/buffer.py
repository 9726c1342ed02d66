"""A real Buffer of one rank, whose CUDA backend launches on the emulator and holds CPU tensors."""

import threading
from types import SimpleNamespace

import torch

from ll_ep.common.errors import Fault
from ll_ep.low_latency import engine

from ...harness.local_ranks import make_local_buffers
from .cluster import LINE_BYTES, view_of

SECONDS = 0.005  # The emulator's clock counts turns, not time.


class Runtime:
    """Stands for DeviceRuntime."""

    def __init__(self, kernels, size_for, open_endpoint):
        self.kernels, self.lock, self.found = kernels, threading.RLock(), []
        nbytes, stride = size_for([True]), kernels.STRIDE_BYTES
        base = kernels.allocate("the buffer", stride + nbytes, stride, stride + nbytes) + stride
        topology = torch.frombuffer(bytearray(kernels.topology_of(base, [base], [])), dtype=torch.uint8)
        view_of(base - len(topology), len(topology), torch.uint8).copy_(topology)
        page = kernels.allocate("a report", kernels.REPORT_BYTES, LINE_BYTES, kernels.REPORT_BYTES)
        report = kernels.Report(page, 0, kernels.allocate("the count of interrupts", 4, LINE_BYTES, 4))
        report.clear()
        place = {"local": base, "rank": 0, "same_node": [base], "remote_peers": [], "network": None}
        self.region = SimpleNamespace(**place, report=report, nbytes=nbytes, library_bytes=0, description="")
        self.endpoint = open_endpoint(self.region)
        self.lifetime = SimpleNamespace(
            note_use=lambda: 0,
            keep=lambda tensors: None,
            end=lambda: None,
            tensor=lambda nbytes, offset=0, keeps_alive=False: view_of(base + offset, nbytes, torch.uint8),
        )

    def faults(self):
        self.found = [Fault(*fields) for fields in self.region.report.new_faults()] or self.found
        return self.found

    def wait(self):
        assert not self.kernels.run(0)

    settle = wait

    def restart(self, nbytes):
        self.lifetime.tensor(nbytes).zero_()
        self.region.report.clear()
        self.found = []


class WaitsForEachCall:
    """The emulator runs kernels only when it is told to, and torch's operations do not queue behind them."""

    def __init__(self, buffer, kernels):
        self._buffer, self._kernels = buffer, kernels

    def __getattr__(self, name):
        return self._waiting(getattr(self._buffer, name))

    def _waiting(self, call):
        def waiting(*arguments, **options):
            results = call(*arguments, **options)
            assert not self._kernels.run(0)
            return (*results[:-1], self._waiting(results[-1])) if isinstance(results, tuple) else results

        return waiting if callable(call) else call


def emulated_buffer(kernels, monkeypatch, nbytes):
    launch_on_the_emulator(kernels, monkeypatch)
    return WaitsForEachCall(make_local_buffers(1, nbytes, device="cpu")[0], kernels)


def launch_on_the_emulator(kernels, monkeypatch):
    """For the low-latency calls of the buffers that are made afterwards."""
    from ll_ep.low_latency import cuda, usual

    kernels.reset(1, 0, False)
    allocated = []  # As torch's allocator does for queued kernels, this keeps them from being reused.

    def empty(size, strides, dtype):
        allocated.append(torch.empty_strided(size, strides, dtype=dtype))
        return allocated[-1]

    def keep(make):
        return lambda *arguments: (allocated.append(make(*arguments)), allocated[-1])[1]

    streams = SimpleNamespace(handle=0, enter=lambda: 0, protect=lambda *tensors: None)
    for module in (cuda, usual):
        monkeypatch.setattr(module, "_kernels", kernels)
    monkeypatch.setattr(cuda, "uninitialised", lambda device, *layout: empty(*layout))
    for name in ("vector_rows", "densified"):
        monkeypatch.setattr(cuda, name, keep(getattr(cuda, name)))
    monkeypatch.setattr(usual, "empty_on_current_device", torch._C._dynamo.guards._empty_strided_cpu)
    monkeypatch.setattr(
        cuda, "DeviceRuntime", lambda *given: Runtime(kernels, size_for=given[3], open_endpoint=given[5])
    )

    class CallThatWaits(cuda.CudaCall):
        def __init__(self, *parts):
            super().__init__(*parts)
            assert not kernels.run(0)

        def receive(self):
            super().receive()
            assert not kernels.run(0)

    monkeypatch.setattr(cuda, "CudaCall", CallThatWaits)

    def open_backend(context):
        device, timeout_ns = SimpleNamespace(index=0), int(SECONDS * 1e9)
        settings = SimpleNamespace(
            nbytes=context.settings.nbytes, shrink=False, usable_sms=4, timeout_ns=timeout_ns, device=device
        )
        return cuda.CudaBackend(context.rendezvous, settings, streams)

    monkeypatch.setattr(engine, "_open_backend", open_backend)
