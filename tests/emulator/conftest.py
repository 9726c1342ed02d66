import shutil

import pytest

from ..harness.flags import flags_up_to
from .low_latency.build import build


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    """The low-latency ones."""
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    return build(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(autouse=True)
def room_for_flags():
    with flags_up_to():
        yield
