"""Starts `vllm serve` on this machine's GPUs, and stops it again."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ...comm.rendezvous import LOOPBACK
from .. import world
from .client import Endpoint, ServerError

LOG_TAIL = 6000
POLL_S = 0.5
FIRST_UNPRIVILEGED_PORT, PORTS_TO_TRY = 1024, 100
# vLLM sizes its cache by the GPU's free memory, which means nothing while another server is starting there.
SHARE_OF_A_GPU = ("--gpu-memory-utilization", "0.02", "--kv-cache-memory-bytes", str(4 << 30))
ON_LOOPBACK = {**world.ON_LOOPBACK, "VLLM_HOST_IP": LOOPBACK}

_promised_ports: set[int] = set()


class Placement(NamedTuple):
    ranks: int  # Data-parallel ones.
    shares_gpus: bool


def free_port() -> int:
    """vLLM binds it many seconds later, so it must not be one that the kernel gives out meanwhile."""
    first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    ports = range(FIRST_UNPRIVILEGED_PORT, first_ephemeral)
    for port in random.Random().sample(ports, min(len(ports), PORTS_TO_TRY)):
        if port not in _promised_ports:
            with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port)):
                _promised_ports.add(port)
                return port
    raise ServerError(f"no port below {first_ephemeral} is free: raise net.ipv4.ip_local_port_range")


class Process:
    engine = "vLLM"
    command: tuple[str, ...] = ("vllm.entrypoints.cli.main", "serve")

    def __init__(self, model: str, flags: Sequence[str], environment: dict[str, str], log: Path) -> None:
        self.log, self.port = log, free_port()
        address = ["--host", LOOPBACK, "--port", str(self.port)]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *self.command, model, *flags, *address],
                env={**ON_LOOPBACK, **os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # So that a signal can reach its workers too.
            )

    def printed(self) -> str:
        return self.log.read_text(errors="replace")

    def is_up(self) -> bool:
        if (status := self._process.poll()) is not None:
            tail = self.printed()[-LOG_TAIL:]
            raise ServerError(f"{self.engine} ended with status {status}. Its log ends:\n{tail}")
        return Endpoint(self.port).is_healthy()

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def stop(self) -> None:
        self.send(signal.SIGKILL)
        self._process.wait()


class Deployment(contextlib.AbstractContextManager["Deployment"]):
    """One model, served by all its ranks."""

    def __init__(self, model: str, flags: Sequence[str], placement: Placement, logs: Path, name: str) -> None:
        self.name, self.processes = name, list[Process]()
        ranks = placement.ranks
        parallel = ["--data-parallel-size", str(ranks), "--enable-expert-parallel"] if ranks > 1 else []
        if not placement.shares_gpus:
            self.processes.append(Process(model, [*parallel, *flags], {}, logs / f"{name}.log"))
            self.ranks = [
                Endpoint(self.processes[0].port, rank if ranks > 1 else None) for rank in range(ranks)
            ]
            return
        # One vLLM gives each rank a GPU of its own, so these ranks are servers that find each other.
        meeting = ["--data-parallel-address", LOOPBACK, "--data-parallel-rpc-port", str(free_port())]
        gpus = os.environ.get(
            "CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))
        ).split(",")
        for rank in range(ranks):
            own = [*parallel, *meeting, "--data-parallel-rank", str(rank)] if ranks > 1 else []
            environment = {**world.sharing_a_gpu(rank), "CUDA_VISIBLE_DEVICES": gpus[rank % len(gpus)]}
            log = logs / f"{name}-{rank}.log"
            self.processes.append(Process(model, [*SHARE_OF_A_GPU, *own, *flags], environment, log))
        self.ranks = [Endpoint(process.port) for process in self.processes]

    def wait_until_up(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not all([process.is_up() for process in self.processes]):
            if time.monotonic() > deadline:
                tail = self.processes[0].printed()[-LOG_TAIL:]
                raise ServerError(
                    f"vLLM did not start in {timeout_s:g} s: raise --timeout. Its log ends:\n{tail}"
                )
            time.sleep(POLL_S)

    def __exit__(self, *exception: object) -> None:
        for process in self.processes:
            process.stop()
