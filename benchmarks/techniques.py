"""What each technique of the efforts contributes: they are switched on one after another."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np

from ggufsmith.core.shards import ShardLimit, read_model
from ggufsmith.defaults import EFFORTS
from ggufsmith.display import table
from ggufsmith.pipeline.job import Job
from ggufsmith.pipeline.machine import use_machine
from ggufsmith.pipeline.planning import Request
from ggufsmith.pipeline.saved import Saved
from ggufsmith.quant.planning.presets import find_preset
from ggufsmith.quant.rounding import gptq
from ggufsmith.runtime.evaluation.metrics import measure
from ggufsmith.runtime.modules import linear
from ggufsmith.runtime.modules.linear import Site
from ggufsmith.source import chunks_for, open_source, weights_of
from ggufsmith.tuning import fisher, lessons

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--calibration", type=Path, required=True, help="its first 32 chunks are used")
parser.add_argument("--text", type=Path, required=True, help="judged on its first 32 chunks")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--preset", default="Q4_0")
parser.add_argument("--threads", type=int, default=2)
args = parser.parse_args()


def as_any_other(linears, inputs, route, is_last=False, writes_residual=False):
    return Site(linears, inputs, route, is_last)


trials = gptq._trials
# Each technique, the effort that it belongs to, and what switches it off.
TECHNIQUES = [
    ("Imatrix-weighted rounding", "fast", None),
    ("GPTQ", "tuned", None),
    ("Scales tried under GPTQ", "tuned", patch.object(gptq, "_trials", lambda *_: np.zeros((3, 4), "f"))),
    ("Correction of earlier layers", "tuned", patch.object(lessons, "regress", lambda halves, _: 0 * halves[0])),
    ("Correction of the residual stream", "tuned", patch.object(linear, "Site", as_any_other)),
    ("Damping and steps from held-out tokens", "tuned", patch.object(lessons, "_tried", lambda *_: [])),
    ("Allocation of types", "best", None),
    ("Two-sided rounding", "best", patch.object(fisher.Fisher, "output_hessians", lambda *_: [])),
    (
        "More scales",
        "best",
        patch.object(gptq, "_trials", lambda type, _: trials(type, EFFORTS["tuned"].scale_candidates)),
    ),
]

with use_machine(args.threads, "cpu"), tempfile.TemporaryDirectory() as scratch:
    model = weights_of(open_source(args.model, None), full_precision=True)
    files = []
    chunks = chunks_for(model, args.calibration, 512, 32)
    request = Request(find_preset(args.preset), for_gpu=True)
    for index, (_, effort, _) in enumerate(TECHNIQUES):
        job = Job(model, effort, Saved(Path(scratch)), chunks)
        design = job.design(request)  # the rows of `best` share one backward pass, and so one allocation
        with ExitStack() as switches:
            for *_, off in reversed(TECHNIQUES[index + 1 :]):
                if off:
                    switches.enter_context(off)
            ((unfinished_files,),) = (done.values() for done in job.write({f"{index}.gguf": design}, ShardLimit()))
        files.append(read_model(unfinished_files[0]))
    klds = [result.kld for result in measure([model, *files], chunks_for(model, args.text, 512, 32))[1:]]

rows = [
    [effort, name, f"{kld:.4f}", f"{kld / before:.2f}", f"{kld / klds[0]:.2f}"]
    for (name, effort, _), kld, before in zip(TECHNIQUES, klds, [klds[0], *klds], strict=False)
]
print(table(["Effort", "Adding", "KL divergence", "To the row above", "To `fast`"], rows))
