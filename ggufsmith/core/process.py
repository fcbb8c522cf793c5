"""Settings for a process that is ours alone."""

import os
import signal
import sys
import threading
import time

# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD
_MALLOC = {-1: 256 << 20, -2: 64 << 20, -3: 32 << 20}
_GRACE = 1.5  # seconds


def settle_process() -> None:
    """Call it before NumPy loads. Freed arrays are kept for reuse, since new pages cost a tenth of a pass."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # all parallel work runs on our own pool
    if sys.platform == "linux":
        import ctypes

        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # musl has none
            for setting in _MALLOC.items():
                mallopt(*setting)


def stop_promptly() -> None:
    """Ctrl-C and SIGTERM unwind, which removes partial files. A long call into LAPACK is not waited for:
    what a kill leaves is hidden, and the next run clears it."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    heard, told = os.pipe()

    def watch() -> None:
        while (number := os.read(heard, 1)[0]) not in (signal.SIGINT, signal.SIGTERM):
            pass
        time.sleep(_GRACE)
        os._exit(128 + number)

    if sys.platform != "win32":  # where only a socket could be told
        os.set_blocking(told, False)
        signal.set_wakeup_fd(told)
        threading.Thread(target=watch, daemon=True).start()
