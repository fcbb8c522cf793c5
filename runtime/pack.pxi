# Weights to panels, and activations to the words that meet them. `matrix.Scheme` describes both.
from libc.string cimport memset

from ggufsmith.core.simd cimport (
    absolute, bits_of, from_half, lane_max, lane_sum, load_some, look_up, maximum, nearest, quotient, square_root,
    store, store_bytes, store_shorts, to_half, to_int,
)
from ggufsmith.quant.layout cimport (
    SPAN, Layout, Rows, Span, block_of, level_at, load_floats, load_span, read_layout, rows_from, sub_multiple,
    sub_offset, sub_scale, unit_of,
)


cdef struct Scheme:
    int per_word, group, block
    bint rounds_to_bytes
    Py_ssize_t columns, padded, words, groups


# Two groups of this Euclidean length have a dot product below 2^31.
cdef float LONGEST = 46300


cdef Scheme read_scheme(scheme):
    return Scheme(
        scheme.per_word, scheme.group, scheme.block, scheme.rounds_to_bytes,
        scheme.columns, scheme.padded, scheme.words, scheme.groups,
    )


cdef inline vi two_shorts(vf first, vf second) noexcept nogil:
    return to_int(first) & 0xffff | to_int(second) << 16


cdef void pack_floats(const Scheme* s, const vf* x, int count, vi* words, vf* scales) noexcept nogil:
    cdef vf peak = splat(0), power = splat(0), per_unit
    cdef int i
    if s.per_word == 1:
        for i in range(count):
            words[i * PANEL_VECTORS] = bits_of(x[i])
        return
    for i in range(count):
        peak = maximum(peak, absolute(x[i]))
        power = multiply_add(x[i], x[i], power)
    scales[0] = maximum(peak / splat(32767), square_root(power) / splat(LONGEST))
    per_unit = quotient(splat(1), scales[0])
    for i in range(count // 2):
        words[i * PANEL_VECTORS] = two_shorts(nearest(x[2 * i] * per_unit), nearest(x[2 * i + 1] * per_unit))


cdef void pack_span(
    const Scheme* s, const Layout* f, const Span* span, int count, vi* words, vf* scales
) noexcept nogil:
    cdef vf scale
    cdef int i, sub
    if s.per_word == 4:  # the codes as they are; the offsets follow all the scales
        for i in range(count // 4):
            words[i * PANEL_VECTORS] = look_up(f.level_table, span.codes[i]) if f.level_table else span.codes[i]
        for i in range(count // s.group):
            sub = i * s.group // f.sub
            scale = sub_scale(f, span, sub)
            scales[i * PANEL_VECTORS] = scale
            scales[(s.groups + i) * PANEL_VECTORS] = scale * splat(f.lowest) + sub_offset(f, span, sub)
        return
    for sub in range(count // f.sub):
        scale = sub_multiple(f, span, sub)
        scales[block_of(f, sub) * PANEL_VECTORS] = unit_of(f, span.d[block_of(f, sub)])
        for i in range(sub * f.sub // 2, (sub + 1) * f.sub // 2):
            words[i * PANEL_VECTORS] = two_shorts(
                scale * level_at(f, span, 2 * i), scale * level_at(f, span, 2 * i + 1)
            )


def pack(scheme, int type, format, const uint8_t[:, ::1] source, uint32_t[:, :, ::1] panels):
    """Fill (panels, words and scales, PANEL) from stored rows. `format` is None for the float types."""
    cdef Scheme s = read_scheme(scheme)
    cdef bint quantized = format is not None
    cdef Layout f
    cdef vf x[SPAN]
    cdef Span span
    cdef Rows rows
    cdef Py_ssize_t vector, column
    cdef vi* panel
    cdef vi* words
    cdef vf* scales
    cdef int count
    memset(&f, 0, sizeof(f))
    if quantized:
        f = read_layout(format)
    with nogil:
        for vector in range(panels.shape[0] * PANEL_VECTORS):
            rows = rows_from(&source[0, 0], source.shape[1], vector * LANES, source.shape[0])
            panel = <vi*>&panels[vector // PANEL_VECTORS, 0, 0] + vector % PANEL_VECTORS
            for column in range(0, s.columns, 256):
                count = min(s.columns - column, SPAN)
                words = panel + column // s.per_word * PANEL_VECTORS
                scales = <vf*>panel + (s.words + column // s.group) * PANEL_VECTORS
                if quantized:
                    load_span(&f, &rows, column, count, &span)
                    pack_span(&s, &f, &span, count, words, scales)
                else:
                    load_floats(&rows, type, column, count, x)
                    memset(x + count, 0, (SPAN - count) * sizeof(vf))
                    pack_floats(&s, x, min(s.padded - column, SPAN), words, scales)


cdef void round_token(
    const Scheme* s, const float* x, uint8_t* words, float* scales, int apart, float* sums
) noexcept nogil:
    """One row of activations. Its scales are this far `apart`; `sums` gets each group's rounded sum."""
    cdef Py_ssize_t start, stop, group, i
    cdef vf value, peak, power, total
    cdef float unit, per_unit
    if s.per_word == 1:
        for i in range(s.padded // LANES):
            store(<vf*>words + i, load_some(x + i * LANES, s.columns - i * LANES, 0))
        return
    start = 0
    while start < s.padded:
        stop = min(start + s.block, s.padded)
        peak = power = splat(0)
        for i in range(start // LANES, stop // LANES):
            value = load_some(x + i * LANES, s.columns - i * LANES, 0)
            peak = maximum(peak, absolute(value))
            power = multiply_add(value, value, power)
        if s.rounds_to_bytes:
            unit = lane_max(peak) / 127
        else:
            unit = max(lane_max(peak) / 32767, sqrtf(lane_sum(power)) / LONGEST)
        per_unit = 1 / unit if unit > 1e-30 else 0
        if s.block == 32:  # llama.cpp keeps the scale of a small block in F16
            unit = lane_max(from_half(to_half(splat(unit))))
        while start < stop:
            group, total = start // s.group, splat(0)
            for i in range(start // LANES, min(start + s.group, stop) // LANES):
                value = nearest(load_some(x + i * LANES, s.columns - i * LANES, 0) * splat(per_unit))
                total = total + value
                if s.per_word == 4:
                    store_bytes(words + i * LANES, to_int(value))
                else:
                    store_shorts(words + 2 * i * LANES, to_int(value))
            scales[group * apart], sums[group] = unit, unit * lane_sum(total)
            start += s.group
