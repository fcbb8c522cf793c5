# Whole rows to blocks and back.
from libc.string cimport memset

from ggufsmith.core.simd cimport LANES, lane_max, splat_bits, square_root
from ggufsmith.quant.layout cimport (
    SPAN, Rows, decode_span, load_floats, load_span, read_layout, rows_from, scatter, store_span, sub_offset,
    sub_scale,
)


cdef void round_span(const Layout* f, const Grid* grid, const vf* x, int count, Span* span) noexcept nogil:
    """Give each weight the nearest code under the span's scales."""
    cdef Grid g = grid[0]
    cdef Line line
    cdef vi word
    cdef int sub, i, k
    for sub in range(count // f.sub):
        line.scale, line.offset = sub_scale(f, span, sub), sub_offset(f, span, sub)
        line = inverse(line)
        for i in range(sub * f.sub // 4, (sub + 1) * f.sub // 4):
            word = splat_bits(0)
            for k in range(4):
                word |= nearest_code(&g, multiply_add(x[4 * i + k], line.scale, line.offset)) << (8 * k)
            span.codes[i] = word


cdef void round_plainly(const vf* x, int count, Span* span) noexcept nogil:
    """Q8_0 as llama.cpp rounds it: halves away from zero, on a scale not yet narrowed to F16."""
    cdef vf peak, d, per_d, t
    cdef vi word
    cdef int block, i, k
    for block in range(count // 32):
        peak = splat(0)
        for i in range(32 * block, 32 * block + 32):
            peak = maximum(peak, absolute(x[i]))
        d = peak / splat(127)
        per_d = quotient(splat(1), d)
        span.d[block] = to_half(d)
        for i in range(8 * block, 8 * block + 8):
            word = splat_bits(0)
            for k in range(4):
                t = x[4 * i + k] * per_d
                word |= (to_int(t + t) - to_int(t) + 128) << (8 * k)
            span.codes[i] = word


cdef void weigh(const vf* x, const float* importance, int count, float emphasis, vf* weight) noexcept nogil:
    """Importance, raised for large weights: least squares would otherwise shrink them all one way."""
    cdef vf power = splat(0), per_power
    cdef int i
    for i in range(count):
        power = multiply_add(x[i], x[i], power)
    per_power = quotient(splat(emphasis * count), power)
    for i in range(count):
        weight[i] = splat(importance[i]) * square_root(multiply_add(x[i] * x[i], per_power, splat(1)))


cdef inline vf peak_of(const vf* x, int count) noexcept nogil:
    cdef vf peak = splat(0)
    cdef int i
    for i in range(count):
        peak = maximum(peak, absolute(x[i]))
    return peak


def encode(search, int source_type, const uint8_t[:, ::1] source, const float[::1] importance, uint8_t[:, ::1] out):
    """Encode F32, F16 or BF16 rows. Returns the greatest magnitude among them."""
    cdef Layout f = read_layout(search.format)
    cdef Grid g = read_grid(search.codes), multiples = read_grid(search.multiples)
    cdef float emphasis = search.emphasis
    cdef Py_ssize_t n_rows = source.shape[0], columns = importance.shape[0], tile, column
    cdef vf x[SPAN]
    cdef vf weight[SPAN]
    cdef vf peak = splat(0)
    cdef Span span
    cdef Rows rows, out_rows
    cdef int count
    with nogil:
        for tile in range((n_rows + LANES - 1) // LANES):
            rows = rows_from(&source[0, 0], source.shape[1], tile * LANES, n_rows)
            out_rows = rows_from(&out[0, 0], out.shape[1], tile * LANES, n_rows)
            for column in range(0, columns, 256):
                count = min(columns - column, SPAN)
                load_floats(&rows, source_type, column, count, x)
                peak = maximum(peak, peak_of(x, count))
                memset(&span, 0, sizeof(span))
                if g.n_candidates:
                    weigh(x, &importance[column], count, emphasis, weight)
                    fit_span(&f, &g, &multiples, x, weight, count, &span)
                    round_span(&f, &g, x, count, &span)
                else:
                    round_plainly(x, count, &span)
                store_span(&f, &out_rows, column, count, &span)
    return lane_max(peak)


def decode(format, const uint8_t[:, ::1] source, float[:, ::1] out):
    cdef Layout f = read_layout(format)
    cdef Py_ssize_t n_rows = out.shape[0], columns = out.shape[1], tile, column
    cdef vf x[SPAN]
    cdef Span span
    cdef Rows rows, out_rows
    cdef int count
    with nogil:
        for tile in range((n_rows + LANES - 1) // LANES):
            rows = rows_from(&source[0, 0], source.shape[1], tile * LANES, n_rows)
            out_rows = rows_from(&out[0, 0], 4 * columns, tile * LANES, n_rows)
            for column in range(0, columns, 256):
                count = min(columns - column, SPAN)
                load_span(&f, &rows, column, count, &span)
                decode_span(&f, &span, count, x)
                scatter(&out_rows, 4 * column, 4 * count, <vi*>x)
