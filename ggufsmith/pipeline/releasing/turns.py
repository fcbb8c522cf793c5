"""Carries out a plan. If the disk cannot hold it all, files are made, validated, uploaded and deleted in turns."""

import logging
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace

from ggufsmith.core.errors import InputError
from ggufsmith.display import size_text
from ggufsmith.pipeline.releasing.make import making
from ggufsmith.pipeline.releasing.plan import Plan, Step
from ggufsmith.pipeline.releasing.publish import publish
from ggufsmith.pipeline.releasing.spreading import Cluster
from ggufsmith.pipeline.releasing.validate import validate
from ggufsmith.publishing.folder import Folder

log = logging.getLogger(__name__)


def carry_out(
    whole: Plan, replan: Callable[[], Plan], folder: Folder, repo: str | None, public: bool, cluster: Cluster | None
) -> None:
    in_turns = _needs_turns(whole, folder, repo)
    with making(whole, folder, cluster) as make:

        def finish(plan: Plan) -> None:
            validate(plan, folder, make(plan))
            if _reused_wrong_tensors(plan, folder):
                validate(again := _only(replan(), _labels(plan)), folder, make(again))

        if in_turns:
            for turn in _turns(whole, replan, folder):
                finish(turn)
                publish(whole, folder, repo, public)
                folder.free(_labels(turn))
            return
        finish(whole)
    publish(whole, folder, repo, public)


def _turns(whole: Plan, replan: Callable[[], Plan], folder: Folder) -> Iterator[Plan]:
    """Each is planned once the one before it has left the disk."""
    yield (turn := _next_turn(whole, folder))
    left = _labels(whole)
    while turn.steps and (left := left - _labels(turn)):
        yield (turn := _next_turn(_only(replan(), left), folder))


def _needs_turns(plan: Plan, folder: Folder, repo: str | None) -> bool:
    """Refuses a plan that cannot be carried out even so. Without a bound or an upload, a full disk says so itself."""
    if not (repo or plan.options.max_disk) or (needed := plan.disk(plan.steps, folder)) <= _room(plan, folder):
        return False
    if not repo:
        raise _too_little(plan, folder, f"the release needs {size_text(needed)} at once, unless --upload is given")
    freed = sum(step.file.bytes for step in plan.steps if step.file and folder.seems_here(step.file))
    largest = max(plan.steps, key=lambda step: plan.disk([step], folder))
    if (needed := plan.disk([largest], folder)) > _room(plan, folder) + freed:
        raise _too_little(plan, folder, f"{largest.label} alone needs {size_text(needed)}")
    log.info("the disk cannot hold every file, so each is deleted here once it is uploaded")
    return True


def _next_turn(plan: Plan, folder: Folder) -> Plan:
    """Files that are here go first, to make room. A turn has at least one file."""
    if here := [step for step in plan.steps if step.file and folder.seems_here(step.file)]:
        return replace(plan, steps=here)
    room = _room(plan, folder)
    steps: list[Step] = []
    for step in plan.steps:
        if not steps or plan.disk([*steps, step], folder) <= room:
            steps.append(step)
    return replace(plan, steps=steps)


def _room(plan: Plan, folder: Folder) -> int:
    """What an interrupted run left in the workspace is used again, or removed."""
    free = shutil.disk_usage(folder.path).free + folder.workspace_bytes()
    most = plan.options.max_disk
    return free if most is None else min(free, most - folder.bytes() + folder.workspace_bytes())


def _too_little(plan: Plan, folder: Folder, cause: str) -> InputError:
    return InputError(f"{folder.path}: there is room for {size_text(max(0, _room(plan, folder)))}, and {cause}")


def _labels(plan: Plan) -> set[str]:
    return {step.label for step in plan.steps}


def _only(plan: Plan, labels: set[str]) -> Plan:
    return replace(plan, steps=[step for step in plan.steps if step.label in labels])


def _reused_wrong_tensors(plan: Plan, folder: Folder) -> bool:
    """An earlier version may have converted this source otherwise."""
    reused = {step.label for step in plan.asked if step.file}
    return any(file.preset in reused and file.failed("weights") for file in folder.record.files)
