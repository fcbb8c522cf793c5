"""What a weight of each type costs in llama.cpp on the CPU, as the table of `quant/planning/speed.py`."""

import argparse
import tempfile
from pathlib import Path

from layers import write_checkpoint
from peers import rates

import ggufsmith
from ggufsmith.core.model import Type
from ggufsmith.core.reader import read_gguf
from ggufsmith.quant.formats.table import FORMATS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--programs", type=Path, required=True, help="the folder of llama.cpp's programs")
parser.add_argument("--threads", type=int, default=2)
args = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    write_checkpoint("smollm3-3b", folder / "model")
    source = ggufsmith.convert(folder / "model", folder / "source.gguf").path
    imatrix = ggufsmith.imatrix(source, folder / "imatrix", chunks=1, context=64).path
    weights = read_gguf(source).parameters
    for type in (*FORMATS, Type.F16, Type.BF16, Type.F32):
        file = ggufsmith.quantize(source, "F32", folder / "file.gguf", imatrix=imatrix, tensor_type=f"blk={type.name}")
        prompt, generation = (1e12 / weights / rate for rate in rates(args.programs, file.path, args.threads))
        print(f"    Type.{type.name}: Times({generation:.1f}, {prompt:.1f}),", flush=True)
