"""A release's presets, shared out over a cluster whose workers see its folder. Each makes and judges its own."""

import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import as_completed
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from ggufsmith.checks.suite import Findings
from ggufsmith.core.model import Ints, Value
from ggufsmith.core.shards import read_model
from ggufsmith.core.staging import lock_on
from ggufsmith.pipeline.cluster import open_cluster
from ggufsmith.pipeline.job import Job
from ggufsmith.pipeline.machine import use_machine
from ggufsmith.pipeline.releasing.options import Options
from ggufsmith.pipeline.releasing.plan import Plan, Step
from ggufsmith.pipeline.releasing.validate import judge
from ggufsmith.source import open_source, weights_of


@dataclass(frozen=True)
class Cluster:
    scheduler: str
    source: dict[str, Any]  # the arguments of `open_source`
    threads: int | None  # on each worker


class Made(NamedTuple):
    job: Job  # whose workspace holds the imatrix and the own text
    shards: dict[str, list[Path]]  # by file name
    findings: dict[str, Findings]  # by label, if the files have been judged


@dataclass(frozen=True)
class _Share:
    """What a worker is sent. It opens the source for itself."""

    cluster: Cluster
    metadata: Mapping[str, Value]
    job: dict[str, Any]  # the fields of a `Job`, less its model
    steps: dict[str, Step]  # by file name
    options: Options
    eval_chunks: Ints

    def __call__(self) -> tuple[dict[str, list[Path]], dict[str, Findings]]:
        logging.getLogger("ggufsmith").setLevel(logging.ERROR)
        # A worker outlasts an interrupted release, and the next one may send this share to another.
        with lock_on(self.job["saved"].folder), use_machine(self.cluster.threads, self.options.device):
            source = open_source(**self.cluster.source)
            job = Job(replace(weights_of(source, full_precision=True), metadata=self.metadata), **self.job)
            shards = {name: paths for made in made_here(job, self.steps) for name, paths in made.shards.items()}
            files = [replace(read_model(shards[name][0]), source=shards[name][0].name) for name in self.steps]
            steps = list(self.steps.values())
            return shards, judge(source, steps, files, self.options, self.eval_chunks, lambda: job.importance)


def made_here(job: Job, steps: Mapping[str, Step]) -> Iterator[Made]:
    designs = {name: job.design(step.request) for name, step in steps.items() if step.request}
    return (Made(job, shards, {}) for shards in job.write(designs, next(iter(steps.values())).limit))


def made_on(cluster: Cluster, plan: Plan, job: Job, steps: Mapping[str, Step]) -> Iterator[Made]:
    """One share for each worker, since presets that are tuned together share the source's pass."""
    with open_cluster(cluster.scheduler) as (executor, slots):
        names = list(steps)
        count = min(slots(), len(names))
        running = {}
        for first in range(count):
            own = replace(job, saved=job.saved.branch(f"share-{first}"))
            sent = {field.name: getattr(own, field.name) for field in fields(own) if field.name != "model"}
            share = {name: steps[name] for name in names[first::count]}
            task = _Share(cluster, dict(job.model.metadata), sent, share, plan.options, plan.eval_chunks)
            running[executor.submit(task)] = own
        for future in as_completed(running):
            yield Made(running[future], *future.result())
