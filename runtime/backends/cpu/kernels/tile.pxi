# The innermost product: TOKENS rows of activations against a panel of weight rows, held in registers.
from libc.stdint cimport uint8_t, uint32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from ggufsmith.core.simd cimport (
    HAS_TILES, LANES, PANEL_VECTORS, WIDE_SUMS, add_byte_dots, add_short_dots, bits_of, byte_total, from_bits,
    multiply_add, pinned, prefetch, shape_tiles, splat, splat_bits, tile_dots, to_float, vf, vi,
)


cdef enum:
    TOKENS = 6
    PANEL = LANES * PANEL_VECTORS
    ROUGH_GROUP = 128 >> HAS_TILES  # floats that share a scale as bytes

PANEL_ROWS, LANE_COUNT, SUMS_ARE_WIDE, ROUGH_COLUMNS = PANEL, LANES, bool(WIDE_SUMS), ROUGH_GROUP


# What a 32-bit word of either operand holds. The structs only select a specialisation of `tile`.
cdef struct OneFloat:
    char unused


cdef struct TwoShorts:
    char unused


cdef struct FourBytes:  # signed weights, and activations plus BYTE_BIAS
    char unused


cdef struct FourBytesInBlocks:  # the same, where each group's scale is a whole multiple of its block's
    char unused


ctypedef fused Word:
    OneFloat
    TwoShorts
    FourBytes
    FourBytesInBlocks


cdef struct Operands:
    const vi* w               # (groups * steps, PANEL_VECTORS)
    const vi* w_scales        # for each group: what bytes' sums start from, then a scale or a multiple
    const uint32_t* a         # (TOKENS, groups * steps), rows `a_stride` apart
    const float* a_scales     # (groups, TOKENS)
    Py_ssize_t a_stride
    int groups, steps         # a group of words shares its scales; floats have none
    int groups_per_block      # in blocks, a unit follows this many groups' multiples
    vi* totals                # and their sums wait here, where the compiler cannot give them registers


cdef inline void add_step(
    const Word* _word, const vi* w, const uint32_t* a, Py_ssize_t stride, vi* sums
) noexcept nogil:
    cdef vi weights[PANEL_VECTORS]
    cdef vi x
    cdef int t, v, i
    for v in range(PANEL_VECTORS):
        weights[v] = w[v]
    for t in range(TOKENS):
        x = splat_bits(a[t * stride])
        for v in range(PANEL_VECTORS):
            i = t * PANEL_VECTORS + v
            if Word is OneFloat:
                sums[i] = pinned(bits_of(multiply_add(from_bits(weights[v]), from_bits(x), from_bits(sums[i]))))
            elif Word is TwoShorts:
                sums[i] = pinned(add_short_dots(sums[i], weights[v], x))
            else:  # groups are short enough that the sums cannot overflow
                sums[i] = pinned(add_byte_dots(sums[i], x, weights[v]))


cdef inline void add_scaled(const vi* sums, const vi* w_scales, const float* a_scales, vf* out) noexcept nogil:
    cdef vf scales[PANEL_VECTORS]
    cdef vf scale
    cdef int t, v, i
    for v in range(PANEL_VECTORS):
        scales[v] = from_bits(w_scales[v])
    for t in range(TOKENS):
        scale = splat(a_scales[t])
        for v in range(PANEL_VECTORS):
            i = t * PANEL_VECTORS + v
            out[i] = multiply_add(to_float(sums[i]) * scales[v], scale, out[i])


cdef void tile(const Word* word, const Operands* p, vf* out, Py_ssize_t out_stride) noexcept nogil:
    """out (TOKENS, PANEL_VECTORS) += activations times weights. Only floats may have another stride."""
    cdef bint has_bytes = Word is FourBytes or Word is FourBytesInBlocks
    cdef const vi* w = p.w
    cdef const uint32_t* a = p.a
    cdef const vi* scales = p.w_scales
    cdef const float* a_scales = p.a_scales
    cdef Py_ssize_t stride = p.a_stride, step, steps = p.steps
    cdef vi sums[TOKENS * PANEL_VECTORS]
    cdef volatile vi* totals = p.totals
    cdef int _block, _group, t, v, i, groups = p.groups_per_block if Word is FourBytesInBlocks else p.groups
    for _block in range(p.groups // groups if Word is FourBytesInBlocks else 1):
        for t in range(TOKENS if Word is FourBytesInBlocks else 0):
            for v in range(PANEL_VECTORS):
                totals[t * PANEL_VECTORS + v] = splat_bits(0)
        for _group in range(groups):
            if has_bytes and HAS_TILES:
                tile_dots(w, a, stride, sums)
            for t in range(TOKENS):
                for v in range(PANEL_VECTORS):
                    i = t * PANEL_VECTORS + v
                    if has_bytes and HAS_TILES:
                        sums[i] += scales[v]
                    else:
                        sums[i] = scales[v] if has_bytes else splat_bits(0)
            for step in range(0 if has_bytes and HAS_TILES else steps):
                add_step(word, w + step * PANEL_VECTORS, a + step, stride, sums)
            scales += PANEL_VECTORS * has_bytes
            for t in range(TOKENS):
                for v in range(PANEL_VECTORS):
                    i = t * PANEL_VECTORS + v
                    if Word is OneFloat:
                        out[t * out_stride + v] += from_bits(sums[i])
                    elif Word is FourBytes:
                        sums[i] = byte_total(sums[i], 1)
                    elif Word is FourBytesInBlocks:
                        totals[i] = add_short_dots(totals[i], sums[i], scales[v])
            if Word is TwoShorts or Word is FourBytes:
                add_scaled(sums, scales, a_scales, out)
            w = w + steps * PANEL_VECTORS
            a = a + steps
            scales = scales + PANEL_VECTORS
            a_scales = a_scales + TOKENS
        if Word is FourBytesInBlocks:
            add_scaled(<vi*>totals, scales, a_scales - TOKENS, out)
            scales += PANEL_VECTORS


# Called through this table, each gets all the registers to itself.
ctypedef void (*Tile)(const void* word, const Operands* p, vf* out, Py_ssize_t out_stride) noexcept nogil
cdef Tile tiles[4]
tiles[0], tiles[1] = <Tile>tile[OneFloat], <Tile>tile[TwoShorts]
tiles[2], tiles[3] = <Tile>tile[FourBytes], <Tile>tile[FourBytesInBlocks]


cdef inline void any_tile(int per_word, const Operands* p, vf* out, Py_ssize_t out_stride) noexcept nogil:
    tiles[per_word // 2 + (p.groups_per_block > 0)](NULL, p, out, out_stride)


cdef void float_tile(
    const void* w, const void* a, Py_ssize_t a_stride, int steps, vf* out, Py_ssize_t out_stride
) noexcept nogil:
    cdef Operands p = Operands(<const vi*>w, NULL, <const uint32_t*>a, NULL, a_stride, 1, steps, 0, NULL)
    tile(<OneFloat*>NULL, &p, out, out_stride)


cdef inline Py_ssize_t round_up(Py_ssize_t n, Py_ssize_t step) noexcept nogil:
    return (n + step - 1) // step * step


cdef class Scratch:
    """Uninitialised words, aligned for vectors."""
    cdef void* block
    cdef float* words

    def __cinit__(self, Py_ssize_t count):
        self.block = malloc(4 * count + 64)
        if not self.block:
            raise MemoryError
        self.words = <float*>(<uint8_t*>self.block + 64 - <size_t>self.block % 64)

    def __dealloc__(self):
        free(self.block)


def spin_tile(int per_word, int repeats):
    """Run the innermost loop alone, on operands in the nearest cache. Returns how many multiply-adds that was."""
    cdef int steps = 64 if HAS_TILES and per_word == 4 else 256, _repeat
    cdef Scratch scratch = Scratch(512 * PANEL)
    cdef vf* out = <vf*>scratch.words + 257 * PANEL_VECTORS
    cdef vi* words = <vi*>scratch.words
    cdef Operands p = Operands(words, words, <uint32_t*>words, scratch.words, 272, 1, steps, 0, NULL)
    memset(words, 0, 4 * 512 * PANEL)
    if HAS_TILES and per_word == 4:
        p.groups = 4
        p.steps = 16
        shape_tiles(16)
    for _repeat in range(repeats):
        any_tile(per_word, &p, out, PANEL_VECTORS)
    return repeats * steps * per_word * TOKENS * <long long>PANEL
