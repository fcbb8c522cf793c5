# The innermost product: TOKENS rows of activations against a panel of weight rows, held in registers.
from libc.stdint cimport uint8_t, uint32_t
from libc.stdlib cimport free, malloc

from ggufsmith.core.simd cimport (
    BYTE_TOP, HAS_TILES, LANES, PANEL_VECTORS, WIDE_SUMS, add_byte_dots, add_short_dots, byte_total, from_bits,
    multiply_add, pinned, prefetch, shape_tiles, splat, splat_bits, tile_dots, to_float, vf, vi,
)


cdef enum:
    TOKENS = 6
    PANEL = LANES * PANEL_VECTORS

PANEL_ROWS, LANE_COUNT, TOP_BYTE, SUMS_ARE_WIDE = PANEL, LANES, BYTE_TOP, bool(WIDE_SUMS)


# What a 32-bit word of either operand holds. The structs only select a specialisation of `tile`.
cdef struct OneFloat:
    char unused


cdef struct TwoShorts:
    char unused


cdef struct FourBytes:  # unsigned weights, signed activations
    char unused


ctypedef fused Word:
    OneFloat
    TwoShorts
    FourBytes


cdef struct Operands:
    const vi* w               # (groups * steps, PANEL_VECTORS)
    const vf* w_scales        # (groups, PANEL_VECTORS)
    const uint32_t* a         # (TOKENS, groups * steps), rows `a_stride` apart
    const float* a_scales     # (groups, TOKENS)
    Py_ssize_t a_stride
    int groups, steps         # a group of words shares its scales; floats have none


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
                sums[i] = bits_of(multiply_add(from_bits(weights[v]), from_bits(x), from_bits(sums[i])))
            elif Word is TwoShorts:
                sums[i] = pinned(add_short_dots(sums[i], weights[v], x))
            else:  # groups are short enough that the sums cannot overflow
                sums[i] = pinned(add_byte_dots(sums[i], weights[v], x))


cdef void tile(const Word* word, const Operands* p, vf* out, Py_ssize_t out_stride) noexcept nogil:
    """out (TOKENS, PANEL_VECTORS) += activations times weights."""
    cdef const vi* w = p.w
    cdef const uint32_t* a = p.a
    cdef const vf* w_scales = p.w_scales
    cdef const float* a_scales = p.a_scales
    cdef Py_ssize_t stride = p.a_stride, step, steps = p.steps
    cdef vi sums[TOKENS * PANEL_VECTORS]
    cdef vi total
    cdef vf* target
    cdef int _group, t, v, groups = p.groups
    for _group in range(groups):
        if Word is FourBytes and HAS_TILES:
            tile_dots(w, a, stride, sums)
        else:
            for t in range(TOKENS):
                for v in range(PANEL_VECTORS):
                    sums[t * PANEL_VECTORS + v] = splat_bits(0)
            add_step(word, w, a, stride, sums)  # on its own, the first step has nothing to add to
            for step in range(1, steps):
                add_step(word, w + step * PANEL_VECTORS, a + step, stride, sums)
        for t in range(TOKENS):
            for v in range(PANEL_VECTORS):
                target, total = &out[t * out_stride + v], sums[t * PANEL_VECTORS + v]
                if Word is OneFloat:
                    target[0] = target[0] + from_bits(total)
                else:
                    if Word is FourBytes:
                        total = byte_total(total, 1)
                    target[0] = multiply_add(to_float(total) * w_scales[v], splat(a_scales[t]), target[0])
        w, a, w_scales, a_scales = w + steps * PANEL_VECTORS, a + steps, w_scales + PANEL_VECTORS, a_scales + TOKENS


cdef void float_tile(
    const void* w, const void* a, Py_ssize_t a_stride, int steps, vf* out, Py_ssize_t out_stride
) noexcept nogil:
    cdef Operands p = Operands(<const vi*>w, NULL, <const uint32_t*>a, NULL, a_stride, 1, steps)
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
