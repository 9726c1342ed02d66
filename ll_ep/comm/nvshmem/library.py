"""NVSHMEM's host library, through nvshmem4py's bindings.

Its higher layer, nvshmem.core, keeps state of its own, which belongs to whoever else uses it in the process.
"""

from __future__ import annotations

import ctypes
from ctypes import addressof, c_int, c_size_t, c_void_p
from functools import cache
from importlib import import_module
from typing import Any

from .installation import find_installation


@cache
def bindings() -> Any:
    find_installation()  # Loads the library that the bindings will find.
    return import_module("nvshmem.bindings")


@cache
def _without_the_gil() -> ctypes.CDLL:
    """nvshmem4py holds the GIL in its collective allocations, so no thread could time a silent peer out."""
    loaded = ctypes.CDLL(str(find_installation().host_library))
    loaded.nvshmem_align.restype, loaded.nvshmem_align.argtypes = c_void_p, (c_size_t, c_size_t)
    return loaded


def allocate(nbytes: int, alignment: int) -> int:
    """Collective."""
    if address := _without_the_gil().nvshmem_align(alignment, nbytes):
        return int(address)
    raise RuntimeError(f"cannot allocate {nbytes} bytes in NVSHMEM's heap: raise NVSHMEM_SYMMETRIC_SIZE")


def free(address: int) -> None:
    """Collective."""
    _without_the_gil().nvshmem_free(c_void_p(address))


def version() -> str:
    parts = c_int(), c_int(), c_int()
    bindings().vendor_get_version_info(*map(addressof, parts))
    return ".".join(str(part.value) for part in parts)


def is_initialised() -> bool:
    return bool(bindings().init_status() >= bindings().Init_status.STATUS_IS_INITIALIZED)


def new_unique_id() -> str:
    unique_id = _unique_id("")
    _checked("get_uniqueid", addressof(unique_id))
    return unique_id.raw.hex()


def initialise(unique_id: str, rank: int, ranks: int) -> None:
    """Collective, unless NVSHMEM is running already. It then only counts one more user."""
    parsed, attributes = _unique_id(unique_id), bindings().InitAttr()
    _checked("set_attr_uniqueid_args", rank, ranks, addressof(parsed), attributes.ptr)
    _checked("hostlib_init_attr", bindings().Flags.INIT_WITH_UNIQUEID, attributes.ptr)
    # That returns success after most failures: see nvshmemi_try_common_init in NVSHMEM's init.cu.
    if not is_initialised():
        raise RuntimeError("nvshmemx_hostlib_init_attr failed to set up a transport or the heap")


def _unique_id(digits: str) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(bytes.fromhex(digits), bindings().uniqueid_dtype.itemsize)


def _checked(name: str, *arguments: int) -> None:
    try:
        getattr(bindings(), name)(*arguments)
    except bindings().NVSHMEMError as error:
        raise RuntimeError(f"nvshmemx_{name} failed with status {error.status}") from None
