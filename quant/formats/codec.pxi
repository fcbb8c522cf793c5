# Whole rows to blocks and back.
from ggufsmith.core.simd cimport lane_max, load, load_shorts, store, store_shorts
from ggufsmith.quant.formats.layout cimport (
    BF16, F32, Rows, clear_span, decode_span, load_floats, load_span, read_layout, rows_from, scatter, store_span,
    sub_offset, sub_scale,
)


cdef void round_span(const Layout* f, const Grid* grid, const vf* x, int count, Span* span) noexcept nogil:
    """Give each weight the nearest code under the span's scales."""
    cdef Grid g = grid[0]
    cdef Line line
    cdef vi word
    cdef int sub, i, k
    for sub in range(count // f.sub):
        line.scale = sub_scale(f, span, sub)
        line.offset = sub_offset(f, span, sub)
        line = inverse(line)
        for i in range(sub * f.sub // 4, (sub + 1) * f.sub // 4):
            word = splat_bits(0)
            for k in range(4):
                word |= nearest_code(&g, multiply_add(x[4 * i + k], line.scale, line.offset)) << (8 * k)
            span.codes[i] = word


cdef void round_plainly(const vf* x, int count, Span* span) noexcept nogil:
    """Q8_0 as llama.cpp rounds it: halves away from zero, on a scale not yet narrowed to F16."""
    cdef vf d, per_d, t
    cdef vi word
    cdef int block, i, k
    for block in range(count // 32):
        d = peak_of(x + 32 * block, 32) / splat(127)
        per_d = if_less(d, splat(2.95e-39), splat(0), splat(1) / d)  # any scale with a finite inverse
        span.d[block] = to_half(d)
        for i in range(8 * block, 8 * block + 8):
            word = splat_bits(0)
            for k in range(4):
                t = x[4 * i + k] * per_d
                word |= (to_int(t + t) - to_int(t) + 128) << (8 * k)
            span.codes[i] = word


cdef void weigh(const vf* x, const float* importance, int count, float favour, vf* weight) noexcept nogil:
    """With `favour`, a weight of the span's mean magnitude counts 1 + favour times as much as a zero."""
    cdef vf total = splat(0), slope
    cdef int i
    if favour == 0:
        for i in range(count):
            weight[i] = splat(importance[i])
        return
    for i in range(count):
        total = total + absolute(x[i])
    slope = quotient(splat(favour * count), total)
    for i in range(count):
        weight[i] = splat(importance[i]) * multiply_add(absolute(x[i]), slope, splat(1))


cdef void restore_gain(const Layout* f, const vf* x, const vf* weight, float share, Span* span) noexcept nogil:
    """Widen a super-block's units by this share of what it would take to give q·x = x·x."""
    cdef vf q[SPAN]
    cdef vf own = splat(0), held = splat(0), gain
    cdef int i
    decode_span(f, span, SPAN, q)
    for i in range(SPAN):
        own = multiply_add(weight[i] * x[i], x[i], own)
        held = multiply_add(weight[i] * x[i], q[i], held)
    gain = multiply_add(clamp(quotient(own, held), 1, 1.3) - splat(1), splat(share), splat(1))
    span.d[0] = to_half(from_half(span.d[0]) * gain)
    span.dmin[0] = to_half(from_half(span.dmin[0]) * gain)


def encode(search, int source_type, const uint8_t[:, ::1] source, const float[::1] importance, uint8_t[:, ::1] out):
    """Encode F32, F16 or BF16 rows. Returns the greatest magnitude among them."""
    cdef Layout f = read_layout(search.format)
    cdef Grid g = read_grid(search.codes), multiples = read_grid(search.multiples)
    cdef Finder finder = read_finder(search.points)
    cdef bint plain = f.top_height == 255
    cdef Py_ssize_t n_rows = source.shape[0], columns = importance.shape[0], tile, column
    cdef vf x[SPAN]
    cdef vf weight[SPAN]
    cdef vf peak = splat(0)
    cdef Span span
    cdef Rows rows, out_rows
    cdef float favour = search.favour, restored = search.restored
    cdef int count
    with nogil:
        for tile in range((n_rows + LANES - 1) // LANES):
            rows = rows_from(&source[0, 0], source.shape[1], tile * LANES, n_rows)
            out_rows = rows_from(&out[0, 0], out.shape[1], tile * LANES, n_rows)
            for column in range(0, columns, 256):
                count = min(columns - column, SPAN)
                load_floats(&rows, source_type, column, count, x)
                peak = maximum(peak, peak_of(x, count))
                clear_span(&f, &span)
                if plain:
                    round_plainly(x, count, &span)
                elif f.points.dimensions:
                    fit_points(&f, &finder, x, &importance[column], &span)
                else:
                    weigh(x, &importance[column], count, favour, weight)
                    fit_span(&f, &g, &multiples, x, weight, count, &span)
                    round_span(&f, &g, x, count, &span)
                    if restored:
                        restore_gain(&f, x, weight, restored, &span)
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


cdef inline void cast_vector(const uint8_t* source, int source_type, uint8_t* out, int out_type) noexcept nogil:
    cdef vf x
    if source_type == F32:
        x = load(source)
    elif source_type == BF16:
        x = from_bits(load_shorts(source) << 16)
    else:
        x = from_half(load_shorts(source))
    if out_type == F32:
        store(out, x)
    elif out_type == BF16:  # to nearest, ties to even
        store_shorts(out, (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16)
    else:
        store_shorts(out, to_half(x))


def cast(const uint8_t[::1] source, int source_type, uint8_t[::1] out, int out_type):
    """Finite values between F32, F16 and BF16."""
    cdef int size = 4 if source_type == F32 else 2, out_size = 4 if out_type == F32 else 2
    cdef Py_ssize_t count = source.shape[0] // size, whole = count // LANES * LANES, i
    cdef vi tail = splat_bits(0)
    with nogil:
        for i in range(count // LANES):
            cast_vector(&source[i * LANES * size], source_type, &out[i * LANES * out_size], out_type)
        if whole < count:
            memcpy(&tail, &source[whole * size], (count - whole) * size)
            cast_vector(<uint8_t*>&tail, source_type, <uint8_t*>&tail, out_type)
            memcpy(&out[whole * out_size], &tail, (count - whole) * out_size)
