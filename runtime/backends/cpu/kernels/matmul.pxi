# A block of tokens against every panel of a matrix.
from ggufsmith.core.simd cimport store_some
from ggufsmith.quant.formats.layout cimport gather


cdef enum:
    DEPTH = 256 >> PANEL // 64  # words of a panel that all the tokens meet before the next ones are fetched


cdef struct Tokens:  # rounded activations, in whole tiles
    Py_ssize_t tiles, stride
    uint32_t* words  # (tokens, stride)
    float* scales    # (tiles, groups, TOKENS)
    float* sums      # (tokens, groups)


cdef void multiply_panel(const Scheme* s, const vi* panel, const Tokens* a, vf* out) noexcept nogil:
    """out (tokens, PANEL_VECTORS) += the tokens times one panel."""
    cdef const vi* scales = panel + s.words * PANEL_VECTORS
    cdef Py_ssize_t steps = s.group // s.per_word, start = 0, count, t, line
    cdef Py_ssize_t ahead = min(DEPTH * PANEL // 16 // a.tiles + 1, 32)
    cdef Operands p
    cdef vf* target
    cdef vi totals[TOKENS * PANEL_VECTORS]
    p.a_stride = a.stride
    p.groups_per_block = s.groups_per_block
    p.totals = totals
    while start < s.words:
        count = min(s.words - start, DEPTH)
        p.steps = min(steps, count)  # the last group of F16 or BF16 may be short, and goes alone
        p.groups = count // p.steps
        p.w = panel + start * PANEL_VECTORS
        p.w_scales = scales + scales_before(s, start // steps) * PANEL_VECTORS
        for t in range(a.tiles):
            p.a = a.words + t * TOKENS * a.stride + start
            p.a_scales = a.scales + (t * s.groups + start // steps) * TOKENS
            target = out + t * TOKENS * PANEL_VECTORS
            for line in range(t * ahead, (t + 1) * ahead):  # each tile fetches its share of the next weights
                prefetch(<const uint8_t*>(p.w + count * PANEL_VECTORS) + 64 * line)
            any_tile(s.per_word, &p, target, PANEL_VECTORS)
        start += p.groups * p.steps
    if s.has_offsets:
        for t in range(a.tiles):
            float_tile(
                scales + scales_before(s, s.groups) * PANEL_VECTORS, a.sums + t * TOKENS * s.groups, s.groups,
                s.groups, out + t * TOKENS * PANEL_VECTORS, PANEL_VECTORS,
            )


def multiply(
    scheme, const uint32_t[:, :, ::1] panels, const float[:, ::1] x, float[:, ::1] out,
    Py_ssize_t first, Py_ssize_t rows, bint add,
):
    """out[:, first:rows] = x times those weight rows, on top of what is there if `add`. `first` starts a panel."""
    cdef Scheme s = read_scheme(scheme)
    cdef Py_ssize_t n = x.shape[0], padded = round_up(n, TOKENS), stride = round_up(s.words, 32) + 16
    cdef Scratch scratch = Scratch(padded * (PANEL + stride + 2 * s.groups))
    cdef vf* results = <vf*>scratch.words
    cdef Py_ssize_t t, panel, v, row
    cdef Tokens a
    a.tiles = padded // TOKENS
    a.stride = stride
    a.words = <uint32_t*>scratch.words + padded * PANEL
    a.scales = <float*>a.words + padded * stride
    a.sums = a.scales + padded * s.groups
    with nogil:
        if s.per_word == 4:
            shape_tiles(s.group // 4)
        for t in range(padded):
            round_token(
                &s, &x[min(t, n - 1), 0], BYTE_BIAS, <uint8_t*>(a.words + t * stride),
                a.scales + t // TOKENS * TOKENS * s.groups + t % TOKENS, TOKENS, a.sums + t * s.groups,
            )
        for panel in range(first // PANEL, round_up(rows, PANEL) // PANEL):
            for t in range(n):
                for v in range(0, PANEL, 16):
                    prefetch(&out[t, panel * PANEL + v])
            memset(results, 0, 4 * padded * PANEL)
            multiply_panel(&s, <const vi*>&panels[panel, 0, 0], &a, results)
            for t in range(n):
                for v in range(PANEL_VECTORS):
                    row = panel * PANEL + v * LANES
                    if add:
                        results[t * PANEL_VECTORS + v] += load_some(&out[t, 0] + row, rows - row, 0)
                    store_some(&out[t, 0] + row, rows - row, results[t * PANEL_VECTORS + v])


def transpose_scaled(const float[:, ::1] x, const float[::1] gains, float[:, ::1] out, Py_ssize_t column):
    """out[:, column:] = (gains * x) transposed, with one gain for each row of x."""
    cdef Py_ssize_t n = x.shape[0], start, vector, t
    cdef vi words[SPAN]
    cdef Rows rows
    cdef vf gain
    cdef int count, i
    with nogil:
        for start in range(0, x.shape[1], 64):  # few enough rows of `out` that they stay in cache
            count = min(x.shape[1] - start, 64)
            for vector in range(round_up(n, LANES) // LANES):
                t = vector * LANES
                rows = rows_from(&x[0, 0], 4 * x.shape[1], t, n)
                gain = load_some(&gains[t], n - t, 0)
                gather(&rows, 4 * start, 4 * count, words)
                for i in range(count):
                    store_some(&out[start + i, column + t], n - t, gain * from_bits(words[i]))
