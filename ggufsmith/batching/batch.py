import logging
import math
import os
import shutil
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.batching.budget import LOOK_AGAIN, Budget, Needs
from ggufsmith.batching.executors import open_executor
from ggufsmith.batching.jobs import Settings, checked_settings, jobs_of
from ggufsmith.batching.records import claim_folders
from ggufsmith.batching.task import Outcome, Task, run_release
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath, fingerprint
from ggufsmith.core.memory import available_memory
from ggufsmith.core.progress import progress, show_progress
from ggufsmith.core.threads import usable_cores
from ggufsmith.defaults import RELEASE_PRESETS
from ggufsmith.display import table
from ggufsmith.pipeline.output import listed
from ggufsmith.pipeline.releasing.targets import ALL

log = logging.getLogger(__name__)

_LADDER = 16  # about how many files `all` is
_LOOKUPS = 8  # at once, while models are sorted out


@dataclass(frozen=True)
class Summary:
    passed: bool  # every model has a release that passed
    models: list[Outcome]

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {state}" for state, count in Counter(m.state for m in self.models).items())
        rows = [(m.model, m.state, m.folder or "", m.reason) for m in self.models]
        return f"{table(('Model', 'State', 'Folder', 'Reason'), rows)}\n{counts}"


def batch(
    models: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    drop_sources: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    **settings: Any,
) -> Summary:
    """Release each model into a folder of its own under `output`, doing only what is missing or stale.

    `models` are hub ids, folders, folders of models, `org:NAME`, `collection:SLUG` or TOML job files.
    `settings` are `release`'s options; in `upload` and `name`, `{name}` stands for each model's name.
    """
    if any(count is not None and count < 1 for count in (workers, threads)):
        raise InputError("the counts of workers and threads must be at least 1")
    given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items() if v not in (None, ())}
    flags = checked_settings(given, "the batch", Path())
    folder = Path(output)
    every = [job for argument in listed(models) for job in jobs_of(os.fspath(argument), flags, folder)]
    if not (jobs := list({fingerprint(job.model, job.settings): job for job in every}.values())):
        raise InputError("give a model to release")
    repos = Counter(repo for job in jobs if "{name}" not in (repo := job.settings.get("upload", "{name}")))
    if shared := [repo for repo, count in repos.items() if count > 1]:
        raise InputError(f"several models would upload to {shared[0]}: write it like OWNER/{{name}}-GGUF")
    records = claim_folders(jobs, folder, dry_run)
    tasks = [Task(job, record, bool(scheduler), drop_sources) for job, record in zip(jobs, records, strict=True)]

    _each(Task.sort_out, tasks, lambda: _LOOKUPS, "sort out")
    pending = [task for task in tasks if task.outcome is None]
    if dry_run:
        _each(Task.plan, pending, lambda: 1, "plan")
    elif pending:
        _release_all(pending, folder, workers, scheduler, threads)
    outcomes = [task.outcome for task in tasks if task.outcome]
    return Summary(all(outcome.state in ("done", "unchanged", "planned") for outcome in outcomes), outcomes)


def _release_all(
    tasks: list[Task], folder: Path, workers: int | None, scheduler: str | None, threads: int | None
) -> None:
    cores = threads or usable_cores()
    with open_executor(scheduler, min(workers or cores, len(tasks))) as (executor, available):

        def slots() -> int:
            return min(workers or available(), len(tasks))

        local = Needs(available_memory(), shutil.disk_usage(folder).free)
        budget = Budget(
            slots, Needs(math.inf, local.disk) if scheduler else Needs(math.inf, math.inf) if workers else local
        )

        def submit(size: int, source: str, output: str, settings: Settings) -> None:
            labels = settings.get("presets", RELEASE_PRESETS)
            needs = Needs.of(size, len(labels) + _LADDER * (ALL in labels))
            share = threads if scheduler else max(1, cores // budget.side_by_side(needs))
            with budget.turn(needs):
                executor.submit(run_release, source, output, settings, share).result()

        # One more than can run, so that the next model downloads meanwhile.
        _each(lambda task: task.complete(submit), tasks, lambda: slots() + 1, "release")


def _each(step: Callable[[Task], None], tasks: list[Task], at_once: Callable[[], int], label: str) -> None:
    def run(task: Task) -> None:
        with show_progress(False):
            step(task)
        if (outcome := task.outcome) and outcome.state != "unchanged" and not stopped:
            log.info("%s: %s", Path(outcome.model).name, outcome.state)
        advance(1)

    pool = ThreadPoolExecutor(len(tasks))
    stopped = False
    with progress(label, len(tasks)) as advance:
        try:
            running: set[Future[None]] = set()
            waiting = deque(tasks)
            while waiting or running:
                for _ in range(min(len(waiting), at_once() - len(running))):
                    running.add(pool.submit(copy_context().run, run, waiting.popleft()))
                done, running = wait(running, LOOK_AGAIN, FIRST_COMPLETED)
                for future in done:
                    future.result()
        finally:
            stopped = True
            pool.shutdown(wait=False, cancel_futures=True)
