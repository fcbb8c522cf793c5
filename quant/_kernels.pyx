"""Vector kernels for block formats. `codec.py` checks shapes and allocates; these only loop."""

include "ggufsmith/core/selftest.pxi"
include "rounding/search.pxi"
include "rounding/lattice.pxi"
include "formats/codec.pxi"
include "rounding/gptq.pxi"
