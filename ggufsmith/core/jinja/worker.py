"""The sandbox's process: one JSON line in and one out.

Jinja's sandbox keeps a template from running code, but not from looping or filling memory.
A process of its own can be stopped from both.
"""

import faulthandler
import json
import sys
from collections.abc import Callable
from typing import Any

from ggufsmith.core.jinja import comparison, porting, reference

SECONDS = 5
MEMORY = 1 << 30
LONGEST_TEXT = 1 << 26
_PORTING_TRIES = 12  # it renders every conversation again for each rewrite

_JOBS: dict[str, Callable[..., str]] = {
    "render": reference.render,
    "compare": comparison.first_difference,
    "port": porting.ported,
    "endings": comparison.turn_endings,
}


def _answer(job: str, *arguments: Any) -> dict[str, str]:
    try:
        text = _JOBS[job](*arguments)
        return {"text": text} if len(text.encode()) <= LONGEST_TEXT else {"error": "its text is too long"}
    except Exception as error:  # a template may raise anything
        return {"error": str(error)[:300] or type(error).__name__}


def main() -> None:
    if sys.platform == "linux":
        import resource

        if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[1] < MEMORY:
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    for line in sys.stdin:
        job, *arguments = json.loads(line)
        faulthandler.dump_traceback_later(SECONDS * (_PORTING_TRIES if job == "port" else 1), exit=True)
        print(json.dumps(_answer(job, *arguments)), flush=True)  # noqa: T201
        faulthandler.cancel_dump_traceback_later()
