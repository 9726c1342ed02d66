"""How the process is ending."""

import ctypes
import sys


def exits_by_exception() -> bool:
    """Such as KeyboardInterrupt. Nobody then wants the calls that are still waiting for a peer."""
    return hasattr(sys, "last_value")


def skip_native_exit_handlers() -> None:
    """Python will end as usual, and the process with its status, but without the C exit handlers so far."""
    libc = ctypes.CDLL(None)
    # They run in reverse order.
    libc.on_exit(libc._exit, None)
    libc["__cxa_atexit"](libc.fflush, None, None)
