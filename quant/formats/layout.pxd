# Moves LANES rows at a time between their stored bytes and vectors, one row in each lane.
from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memcpy, memset

from ggufsmith.core.simd cimport (
    LANES, from_bits, from_half, if_less, look_up, multiply_add, splat, splat_bits, store, to_float, transpose, vf, vi,
)
from ggufsmith.quant.formats.points cimport (
    Points, code_at, name_points, name_trits, read_points, spell_points, spell_trits,
)


cdef enum:
    SPAN = 256
    SPAN_WORDS = 80  # the stored bytes of the widest format's span, rounded up to whole vectors
    # GGUF's ids of the float types
    F32 = 0
    F16 = 1
    BF16 = 30


cdef struct Move:
    uint32_t stored, field  # word indices
    uint32_t down, up       # shifts from the stored word to the field's
    uint32_t mask, flip     # in the field's word


cdef struct Layout:  # a `Format`
    int block, block_bytes, sub, lowest, top_height, top_scale, scale_step, scale_zero, min_zero, n_moves
    bint has_offset, has_exponent, has_trits
    float unit
    Points points
    const uint8_t* level_table  # NULL where levels are evenly spaced
    const Move* moves


cdef struct Span:  # 256 columns of LANES rows, in the order of `Field`
    vi codes[64]
    vi scales[16]
    vi mins[16]
    vi d[8]
    vi dmin[8]
    vi entries[64]
    vi signs[32]


cdef struct Rows:  # LANES rows of an array; past its end, lanes repeat the last row
    uint8_t* at[LANES]


cdef inline Layout read_layout(format):
    """The result points into `format`."""
    cdef bytes moves = format.moves, table = format.level_table
    cdef Layout f
    f.block = format.block
    f.block_bytes = format.block_bytes
    f.sub = format.sub
    f.has_offset = format.has_offset
    f.lowest = format.lowest
    f.top_height = format.top_height
    f.top_scale = format.top_scale
    f.scale_step = format.scale_step
    f.scale_zero = format.scale_zero
    f.min_zero = format.min_zero
    f.has_exponent = format.has_exponent
    f.has_trits = format.has_trits
    f.unit = format.unit
    f.points = read_points(format.lattice)
    f.n_moves = len(moves) // sizeof(Move)
    f.moves = <const Move*><const char*>moves
    f.level_table = NULL
    if table:
        f.level_table = table
    return f


cdef inline Rows rows_from(const void* data, Py_ssize_t stride, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    cdef Rows rows
    cdef int lane
    for lane in range(LANES):
        rows.at[lane] = <uint8_t*>data + stride * min(first + lane, count - 1)
    return rows


cdef inline void gather(Rows* rows, Py_ssize_t offset, int size, vi* words) noexcept nogil:
    """Transpose `size` bytes of each row into words. The last LANES words are padded with zeros."""
    cdef int lane, done = 0
    cdef vi tail[LANES]
    cdef Rows tail_rows
    while size - done >= <int>sizeof(vi):
        transpose(rows.at, offset + done, words + done // 4)
        done += sizeof(vi)
    if done < size:
        for lane in range(LANES):
            tail[lane] = splat_bits(0)
            memcpy(&tail[lane], rows.at[lane] + offset + done, size - done)
        tail_rows = rows_from(tail, sizeof(vi), 0, LANES)
        transpose(tail_rows.at, 0, words + done // 4)


cdef inline void scatter(Rows* rows, Py_ssize_t offset, int size, const vi* words) noexcept nogil:
    """The inverse of `gather`. Lanes go last to first, so a real row overwrites its repeats."""
    cdef int lane, done = 0
    cdef vi lines[LANES]
    cdef Rows source = rows_from(words, sizeof(vi), 0, LANES)
    while done < size:
        transpose(source.at, done * LANES, lines)
        for lane in range(LANES - 1, -1, -1):
            if size - done >= <int>sizeof(vi):
                store(rows.at[lane] + offset + done, from_bits(lines[lane]))
            else:
                memcpy(rows.at[lane] + offset + done, &lines[lane], size - done)
        done += sizeof(vi)


cdef inline void load_floats(Rows* rows, int type, Py_ssize_t column, int count, vf* x) noexcept nogil:
    """Up to SPAN columns of F32, F16 or BF16 rows."""
    cdef vi pairs[SPAN]
    cdef int i
    if type == F32:
        gather(rows, 4 * column, 4 * count, <vi*>x)
        return
    gather(rows, 2 * column, 2 * count, pairs)
    for i in range((count + 1) // 2):
        if type == BF16:
            x[2 * i] = from_bits(pairs[i] << 16)
            x[2 * i + 1] = from_bits(pairs[i] >> 16 << 16)
        else:
            x[2 * i] = from_half(pairs[i])
            x[2 * i + 1] = from_half(pairs[i] >> 16)


cdef inline void clear_span(const Layout* f, Span* span) noexcept nogil:
    memset(span, 0, sizeof(Span) if f.points.dimensions or f.has_trits else sizeof(Span) - 96 * sizeof(vi))


cdef inline void load_span(const Layout* f, Rows* rows, Py_ssize_t column, int count, Span* span) noexcept nogil:
    cdef vi stored[SPAN_WORDS]
    cdef vi* fields = <vi*>span
    cdef const Move* move
    cdef int i
    if count < SPAN:
        memset(stored, 0, sizeof(stored))
    gather(rows, column // f.block * f.block_bytes, count // f.block * f.block_bytes, stored)
    clear_span(f, span)
    for i in range(f.n_moves):
        move = &f.moves[i]
        fields[move.field] |= (
            stored[move.stored] >> splat_bits(move.down) << splat_bits(move.up) & splat_bits(move.mask)
        ) ^ splat_bits(move.flip)
    if f.points.dimensions:
        spell_points(&f.points, span.entries, span.signs, span.codes)
    elif f.has_trits:
        spell_trits(span.entries, span.codes)


cdef inline void store_span(const Layout* f, Rows* rows, Py_ssize_t column, int count, Span* span) noexcept nogil:
    cdef vi stored[SPAN_WORDS]
    cdef vi* fields = <vi*>span
    cdef const Move* move
    cdef int i
    if f.points.dimensions:
        name_points(&f.points, span.codes, span.entries, span.signs)
    elif f.has_trits:
        name_trits(span.codes, span.entries)
    memset(stored, 0, sizeof(stored))
    for i in range(f.n_moves):
        move = &f.moves[i]
        stored[move.stored] |= (
            (fields[move.field] ^ splat_bits(move.flip)) & splat_bits(move.mask)
        ) >> splat_bits(move.up) << splat_bits(move.down)
    scatter(rows, column // f.block * f.block_bytes, count // f.block * f.block_bytes, stored)


cdef inline int block_of(const Layout* f, int sub) noexcept nogil:
    return sub if f.block == f.sub else 0


cdef inline vf unit_of(const Layout* f, vi d) noexcept nogil:
    """What a stored `d` stands for. An exponent means 2^(d - 128), which is denormal below 2."""
    if f.has_exponent:
        return if_less(to_float(d), splat(2), from_bits((d + 1) << 21), from_bits((d - 1) << 23))
    return from_half(d) * splat(f.unit)


cdef inline vf sub_multiple(const Layout* f, const Span* span, int sub) noexcept nogil:
    return multiply_add(to_float(span.scales[sub]), splat(f.scale_step), splat(-f.scale_zero))


cdef inline vf sub_scale(const Layout* f, const Span* span, int sub) noexcept nogil:
    return unit_of(f, span.d[block_of(f, sub)]) * sub_multiple(f, span, sub)


cdef inline vf sub_offset(const Layout* f, const Span* span, int sub) noexcept nogil:
    return from_half(span.dmin[block_of(f, sub)]) * (splat(f.min_zero) - to_float(span.mins[sub]))


cdef inline vf level_at(const Layout* f, const Span* span, int column) noexcept nogil:
    cdef vi code = code_at(span.codes, column)
    if f.level_table:
        code = look_up(f.level_table, code) & 255
    return to_float(code) + splat(f.lowest)


cdef inline void decode_span(const Layout* f, const Span* span, int count, vf* x) noexcept nogil:
    cdef int sub, i
    cdef vf scale, offset
    for sub in range(count // f.sub):
        scale = sub_scale(f, span, sub)
        offset = sub_offset(f, span, sub)
        for i in range(sub * f.sub, (sub + 1) * f.sub):
            x[i] = multiply_add(scale, level_at(f, span, i), offset)
