"""Vector kernels for block formats. `codec.py` checks shapes and allocates; these only loop."""

include "search.pxi"
include "codec.pxi"
include "feedback.pxi"
