"""Progress bars on stderr. They are off unless the caller, such as the CLI, asks for them."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Advance = Callable[[float], None]

_shown: ContextVar[bool] = ContextVar("progress", default=False)


@contextmanager
def show_progress(shown: bool = True) -> Iterator[None]:
    """Draw progress bars for the calls made inside this block."""
    token = _shown.set(shown)
    try:
        yield
    finally:
        _shown.reset(token)


def progress_shown() -> bool:
    return _shown.get()


@contextmanager
def progress(label: str, total: float) -> Iterator[Advance]:
    """Yields a function that any thread calls with the amount it has done."""
    if not progress_shown():
        yield lambda amount: None
        return
    from tqdm import tqdm

    lock = threading.Lock()
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    pace = {"leave": False} if sys.stderr.isatty() else {"delay": 1, "mininterval": 5}  # a log keeps every redraw
    with tqdm(desc=label, total=total, bar_format=layout, **pace) as bar:

        def advance(amount: float) -> None:
            with lock:
                bar.update(min(amount, total - bar.n))

        yield advance
