"""DeepEP's clients, from their own wheels, under `ll-ep run`."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from ..harness.commands import ROOT
from .deep_ep_clients import CLIENTS, DEVICE

pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


@pytest.mark.parametrize("client", CLIENTS)
def test_a_layer_goes_round(client):
    if find_spec(client) is None:
        pytest.skip(f"needs {client}: run .ci/engines")
    command = [sys.executable, "-m", "ll_ep", "run", "-m", f"{__package__}.deep_ep_clients", client]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
