"""Vector kernels of the forward pass. `matrix.py` and `ops.py` check shapes and allocate."""

include "tile.pxi"
include "pack.pxi"
include "matmul.pxi"
include "rows.pxi"
include "attention.pxi"
include "wkv.pxi"
