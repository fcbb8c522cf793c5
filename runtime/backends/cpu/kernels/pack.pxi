# Weights to panels, and activations to the words that meet them. `matrix.Scheme` describes both.

from ggufsmith.core.simd cimport (
    BYTE_BIAS, absolute, add_to_bytes, first_lane, from_half, lane_max, lane_sum, load, load_some, look_up, maximum,
    negated_byte_sums, nearest, quotient, square_root, store, store_bytes, store_shorts, to_half, to_int,
)
from ggufsmith.quant.formats.layout cimport (
    SPAN, Layout, Rows, Span, decode_span, load_floats, load_span, read_layout, rows_from, sub_multiple, sub_offset,
    sub_scale, unit_of,
)


cdef struct Scheme:
    int per_word, group, block, centre, groups_per_block
    bint has_offsets
    Py_ssize_t columns, padded, words, groups


# Two groups of this Euclidean length have a dot product below 2^31.
cdef float LONGEST = 46300
# Narrow sums of bytes take every other pair of columns. Rounded from this length, two halves have one below 2^15.
cdef float LONGEST_HALF = 1e9 if WIDE_SUMS else 177
cdef float TOP_WEIGHT = 127 if WIDE_SUMS else 64
cdef float FIRST_HALF[16]
FIRST_HALF[:] = [1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0]


cdef Scheme read_scheme(scheme):
    return Scheme(
        scheme.per_word, scheme.group, scheme.block, scheme.centre, scheme.groups_per_block, scheme.has_offsets,
        scheme.columns, scheme.padded, scheme.words, scheme.groups,
    )


cdef inline Py_ssize_t scales_before(const Scheme* s, Py_ssize_t group) noexcept nogil:
    """In words of one row."""
    return group * (s.per_word // 2) + (group // s.groups_per_block if s.groups_per_block else 0)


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


cdef void pack_rough(const Scheme* s, const vf* x, vi* words, vi* scales) noexcept nogil:
    """One group of floats, as bytes."""
    cdef vf peak = splat(0), first = splat(0), second = splat(0), unit, per_unit
    cdef vi levels, bias = splat_bits(0)
    cdef int step, i
    for step in range(s.group // 4):
        for i in range(4 * step, 4 * step + 2):
            peak = maximum(peak, maximum(absolute(x[i]), absolute(x[i + 2])))
            first = multiply_add(x[i], x[i], first)
            second = multiply_add(x[i + 2], x[i + 2], second)
    unit = maximum(peak / splat(TOP_WEIGHT), square_root(maximum(first, second)) / splat(LONGEST_HALF))
    per_unit = quotient(splat(1), unit)
    for step in range(s.group // 4):
        levels = splat_bits(0)
        for i in range(4):
            levels = levels | (to_int(nearest(x[4 * step + i] * per_unit)) & 0xff) << 8 * i
        words[step * PANEL_VECTORS] = levels
        bias = add_byte_dots(bias, splat_bits(BYTE_BIAS * 0x01010101U), levels)
    scales[0] = negated_byte_sums(bias)
    scales[PANEL_VECTORS] = bits_of(unit)


cdef void pack_bytes(
    const Scheme* s, const Layout* f, const Span* span, int count, vi* words, vi* scales, vf* offsets
) noexcept nogil:
    cdef vi levels, bias, scale
    cdef int i, group, sub, steps = s.group // 4
    for group in range(count // s.group):
        sub = group * s.group // f.sub
        bias = splat_bits(0)
        for i in range(group * steps, (group + 1) * steps):
            levels = look_up(f.level_table, span.codes[i]) if f.level_table else span.codes[i]
            words[i * PANEL_VECTORS] = levels = add_to_bytes(levels, f.lowest - s.centre)
            bias = add_byte_dots(bias, splat_bits(BYTE_BIAS * 0x01010101U), levels)
        scale = bits_of(sub_scale(f, span, sub))
        if s.groups_per_block:
            scale = (to_int(sub_multiple(f, span, sub)) & 0xffff) * 0x10001
        scales[2 * group * PANEL_VECTORS] = negated_byte_sums(bias)
        scales[(2 * group + 1) * PANEL_VECTORS] = scale
        if s.has_offsets:
            offsets[group * PANEL_VECTORS] = sub_scale(f, span, sub) * splat(s.centre) + sub_offset(f, span, sub)
    if s.groups_per_block:
        scales[2 * s.groups_per_block * PANEL_VECTORS] = bits_of(unit_of(f, span.d[0]))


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
    cdef vi* scales
    cdef vf* offsets
    cdef int count, group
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
                scales = panel + (s.words + scales_before(&s, column // s.group)) * PANEL_VECTORS
                if quantized:
                    load_span(&f, &rows, column, count, &span)
                if s.per_word == 4 and s.block:
                    offsets = <vf*>panel + (s.words + scales_before(&s, s.groups) + column // s.group) * PANEL_VECTORS
                    pack_bytes(&s, &f, &span, count, words, scales, offsets)
                    continue
                if quantized:
                    decode_span(&f, &span, count, x)
                else:
                    load_floats(&rows, type, column, count, x)
                memset(x + count, 0, (SPAN - count) * sizeof(vf))
                count = min(s.padded - column, SPAN)
                if s.per_word < 4:
                    pack_floats(&s, x, count, words, <vf*>scales)
                    continue
                for group in range(count // s.group):
                    pack_rough(
                        &s, x + group * s.group, words + group * s.group // 4 * PANEL_VECTORS,
                        scales + 2 * group * PANEL_VECTORS,
                    )


cdef inline float round_block(const float* x, int count, vf* levels) noexcept nogil:
    """To 8 bits, as llama.cpp rounds what meets a quantized matrix. Returns the unit, which it keeps in F16
    for a small block."""
    cdef vf peak = splat(0), per_unit
    cdef float unit
    cdef int i
    for i in range(count // LANES):
        peak = maximum(peak, absolute(load(x + i * LANES)))
    unit = lane_max(peak) / 127
    per_unit = splat(1 / unit if unit > 1e-30 else 0)
    for i in range(count // LANES):
        levels[i] = nearest(load(x + i * LANES) * per_unit)
    return first_lane(from_half(to_half(splat(unit)))) if count == 32 else unit


cdef void round_to_bytes(
    const Scheme* s, const float* x, int bias, uint8_t* words, float* scales, int apart, float* sums
) noexcept nogil:
    cdef vf levels[SPAN]
    cdef vf total
    cdef vi flip = splat_bits(-bias)
    cdef Py_ssize_t block, group = 0
    cdef int block_size = s.block, size = s.group, i, first
    cdef float unit
    for block in range(s.columns // block_size):
        unit = round_block(x, 32, levels) if block_size == 32 else round_block(x, SPAN, levels)
        for i in range(block_size // LANES):
            store_bytes(words + i * LANES, to_int(levels[i]) ^ flip)
        first = 0
        while first < block_size:
            scales[group * apart] = unit
            if s.has_offsets:
                total = splat(0)
                for i in range(first // LANES, (first + size) // LANES):
                    total = total + levels[i]
                sums[group] = unit * lane_sum(total)
            first = first + size
            group = group + 1
        x = x + block_size
        words = words + block_size


cdef void round_roughly(
    const Scheme* s, const float* x, int bias, uint8_t* words, float* scales, int apart
) noexcept nogil:
    cdef vf values[ROUGH_GROUP]
    cdef vf peak, power, per_unit
    cdef vi flip = splat_bits(-bias)
    cdef Py_ssize_t group, start
    cdef int i
    cdef float first, longest, unit
    for group in range(s.groups):
        start = group * ROUGH_GROUP
        peak = splat(0)
        power = splat(0)
        for i in range(ROUGH_GROUP // LANES):
            values[i] = load_some(x + start + i * LANES, s.columns - start - i * LANES, 0)
            peak = maximum(peak, absolute(values[i]))
            power = multiply_add(values[i], values[i], power)
        first = lane_sum(power * load(FIRST_HALF))
        longest = sqrtf(max(first, lane_sum(power) - first))
        scales[group * apart] = unit = max(longest / LONGEST_HALF, lane_max(peak) / 127)
        per_unit = splat(1 / unit if unit > 1e-30 else 0)
        for i in range(ROUGH_GROUP // LANES):
            store_bytes(words + start + i * LANES, to_int(nearest(values[i] * per_unit)) ^ flip)


cdef void round_to_shorts(const Scheme* s, const float* x, uint8_t* words, float* scales, int apart) noexcept nogil:
    cdef vf values[SPAN]
    cdef vf peak, power, per_unit
    cdef Py_ssize_t group, start
    cdef int i, count, block, size = s.block
    cdef float unit
    for group in range(s.groups):
        start = group * SPAN
        peak = splat(0)
        power = splat(0)
        count = min(s.padded - start, SPAN)
        for i in range(0 if size else count // LANES):
            values[i] = load_some(x + start + i * LANES, s.columns - start - i * LANES, 0)
        for block in range(count // size if size else 0):
            unit = round_block(x + start + block * size, size, values + block * size // LANES)
            for i in range(block * size // LANES, (block + 1) * size // LANES):
                values[i] = values[i] * splat(unit)
        for i in range(count // LANES):
            peak = maximum(peak, absolute(values[i]))
            power = multiply_add(values[i], values[i], power)
        scales[group * apart] = unit = max(lane_max(peak) / 32767, sqrtf(lane_sum(power)) / LONGEST)
        per_unit = splat(1 / unit if unit > 1e-30 else 0)
        for i in range(count // LANES):
            store_shorts(words + 2 * (start + i * LANES), to_int(nearest(values[i] * per_unit)))


cdef void round_token(
    const Scheme* s, const float* x, int bias, uint8_t* words, float* scales, int apart, float* sums
) noexcept nogil:
    """One row of activations. Its scales are this far `apart`; `sums` gets each group's rounded sum."""
    cdef Py_ssize_t i
    if s.per_word == 4 and s.block:
        round_to_bytes(s, x, bias, words, scales, apart, sums)
    elif s.per_word == 4:
        round_roughly(s, x, bias, words, scales, apart)
    elif s.per_word == 2:
        round_to_shorts(s, x, words, scales, apart)
    else:
        for i in range(s.padded // LANES):
            store(<vf*>words + i, load_some(x + i * LANES, s.columns - i * LANES, 0))
