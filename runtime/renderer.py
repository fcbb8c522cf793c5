"""A program that renders chat templates, one JSON line in and one out. `templates.py` runs it.

Jinja's sandbox keeps a template from running code, but not from looping or filling memory.
A process of its own can be stopped from both. It imports nothing of ours, so that it starts quickly.
"""

import faulthandler
import json
import re
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

SECONDS, MEMORY, LONGEST_TEXT = 5, 1 << 30, 1 << 26


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


@lru_cache(16)
def _compiled(source: str) -> Template:
    """As transformers sets Jinja up."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    plain = re.sub(
        r"\{%(-?) *(end)?generation *(-?)%\}", lambda m: f"{{%{m[1]} {'endif' if m[2] else 'if true'} {m[3]}%}}", source
    )
    return sandbox.from_string(plain, {"raise_exception": _refuse})


def _answer(template: str, variables: dict[str, Any] | None, date: str) -> dict[str, str]:
    """Without variables, the template is only compiled."""
    try:
        compiled, now = _compiled(template), datetime.fromisoformat(date)
        text = "" if variables is None else compiled.render({**variables, "strftime_now": lambda f: now.strftime(f)})
        return {"text": text} if len(text.encode()) <= LONGEST_TEXT else {"error": "its text is too long"}
    except Exception as error:  # a template may raise anything
        return {"error": str(error)[:300] or type(error).__name__}


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[1] < MEMORY:
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    for line in sys.stdin:
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        print(json.dumps(_answer(*json.loads(line))), flush=True)  # noqa: T201
        faulthandler.cancel_dump_traceback_later()
