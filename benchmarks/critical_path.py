"""Records the thread pool's tasks in a release, cut up as for many cores, and finds the longest chain of them.

Times are each thread's own on the processor. They leave out waits for memory bandwidth, the GIL and the disk.
"""

import argparse
import pkgutil
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from unittest.mock import patch

import ggufsmith
from ggufsmith.core.threads import Pool, usable_cores, use_pool
from ggufsmith.data import CALIBRATION_TEXT
from ggufsmith.display import table
from ggufsmith.pipeline.rates import Rates

STAGES = {
    "Hashing the source": "ggufsmith.pipeline.releasing.subject.Original.weights_sha256.func",
    "Backward pass": "ggufsmith.runtime.passes.gradients._layer_back",
    "Tuning": "ggufsmith.tuning.lockstep.Lockstep.tune_layer",
    "Saving": "ggufsmith.pipeline.saved.Saved.keep_layers",
    "Hashing the files": "ggufsmith.pipeline.releasing.make._record",
    "Checking weights": "ggufsmith.checks.verifier.check_weights",
    "Evaluating": "ggufsmith.runtime.evaluation.comparison.token_scores",
}


@dataclass
class Task:
    own: float = 0.0  # seconds, outside its maps
    maps: list[list["Task"]] = field(default_factory=list)  # one after another, each of tasks side by side
    since: float = 0.0

    @property
    def work(self):
        return self.own + sum(task.work for tasks in self.maps for task in tasks)

    @property
    def path(self):
        return self.own + sum(max(task.path for task in tasks) for tasks in self.maps)


current = ContextVar("task")
stages = defaultdict(Task)


@contextmanager
def running(tasks):
    tasks.append(task := Task(since=time.thread_time()))
    token = current.set(task)
    try:
        yield task
    finally:
        task.own += time.thread_time() - task.since
        current.reset(token)


@contextmanager
def forked():
    parent = current.get()
    parent.own += time.thread_time() - parent.since
    parent.maps.append(tasks := [])
    try:
        yield tasks
    finally:
        parent.since = time.thread_time()


class Recorder(Pool):
    def map(self, job):
        function = job.function

        def timed(item):
            with running(tasks):
                return function(item)

        job.function = timed
        with forked() as tasks:
            return super().map(job)


def as_stage(name, function):
    @wraps(function)
    def recorded(*arguments, **named):
        with forked() as tasks, running(tasks):
            stages[name].maps.append(tasks)
            return function(*arguments, **named)

    return recorded


def estimated(model, cores, **options):
    with patch.object(Rates, "here", lambda: Rates(cores)):
        return ggufsmith.release(model, dry_run=True, **options).estimate.seconds


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="such as a layer that layers.py wrote")
parser.add_argument("--whole", help="a hollow checkpoint of the whole model, whose default release is projected")
parser.add_argument("--presets", default="Q4_K_M")
parser.add_argument("--effort", default="tuned")
parser.add_argument("--chunks", type=int, default=40)
parser.add_argument("--cores", type=int, default=64)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    options = {"presets": args.presets, "output": folder, "effort": args.effort, "text_file": CALIBRATION_TEXT}
    options |= {"chunks": args.chunks, "eval_chunks": 4, "max_kld": 100}
    expected = estimated(args.model, 1, **options)
    with ExitStack() as patches:
        recorded = use_pool(Recorder(args.cores), usable_cores())
        patches.enter_context(patch("ggufsmith.pipeline.machine.use_threads", lambda count: recorded))
        for name, place in STAGES.items():
            patches.enter_context(patch(place, as_stage(name, pkgutil.resolve_name(place))))
        with running([]) as whole:
            ggufsmith.release(args.model, **options)
    layers = Task(maps=[tasks for stage in stages.values() for tasks in stage.maps])
    shown = {**stages, "All of those": layers, "The whole release": whole}
    rows = [(name, f"{t.work:.1f}", f"{t.path:.2f}", f"{t.path / t.work:.1%}") for name, t in shown.items()]
    print(table(("Stage", "Work, s", "Critical path, s", "Share"), rows))
    print(f"\nThe estimate for one core was {expected:.0f} s.")
    if args.whole:
        work = estimated(args.whole, 1, output=f"{folder}/whole") * whole.work / expected
        minutes = work * (1 / args.cores + layers.path / layers.work) / 60
        print(f"Projected for {args.whole}: {work / 3600:.0f} hours of work.")
        print(f"On {args.cores} cores that is {work / args.cores / 60:.0f} to {minutes:.0f} minutes.")
