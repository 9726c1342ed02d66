import signal
import subprocess
import sys

PROGRAM = """
import atexit, ctypes, sys
from ll_ep.common.exiting import skip_native_exit_handlers

libc = ctypes.CDLL(None)
libc["__cxa_atexit"](libc.abort, None, None)
libc.fdopen.restype = ctypes.c_void_p
libc.fputs(b"buffered by C", ctypes.c_void_p(libc.fdopen(1, b"w")))
atexit.register(print, "Python's handler")
if sys.argv[1] == "skip":
    skip_native_exit_handlers()
sys.exit(3)
"""


def test_a_c_exit_handler_that_would_crash_is_skipped_and_nothing_else_is_lost():
    kept, skipped = (
        subprocess.run([sys.executable, "-c", PROGRAM, choice], capture_output=True, text=True)
        for choice in ("keep", "skip")
    )
    assert kept.returncode == -signal.SIGABRT
    assert (skipped.returncode, skipped.stdout) == (3, "Python's handler\nbuffered by C")
