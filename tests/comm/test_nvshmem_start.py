"""What ll_ep makes of NVSHMEM's answers as it starts. No GPU is needed."""

from unittest import mock

import pytest

from ll_ep.comm.nvshmem import library


def test_a_start_that_returns_success_and_has_failed_is_an_error():
    bindings = mock.Mock(NVSHMEMError=OSError)
    bindings.uniqueid_dtype.itemsize, bindings.Init_status.STATUS_IS_INITIALIZED = 128, 2
    with mock.patch.object(library, "bindings", lambda: bindings):
        bindings.init_status.return_value = 2
        library.initialise("", 0, 2)
        bindings.init_status.return_value = 1  # Only the bootstrap is up.
        with pytest.raises(RuntimeError, match="failed to set up a transport"):
            library.initialise("", 0, 2)
