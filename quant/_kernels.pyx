"""Vector kernels for block formats. `codec.py` checks shapes and allocates; these only loop."""

include "ggufsmith/core/selftest.pxi"
include "search.pxi"
include "lattice.pxi"
include "codec.pxi"
include "feedback.pxi"
