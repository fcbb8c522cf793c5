# The innermost product: TOKENS rows of activations against a panel of weight rows, held in registers.
from libc.stdint cimport uint8_t, uint32_t
from libc.stdlib cimport free, malloc

from ggufsmith.core.simd cimport (
    LANES, PANEL_VECTORS, add_shorts, dot_bytes, dot_shorts, from_bits, multiply_add, pinned, prefetch, splat,
    splat_bits, to_float, vf, vi,
)


cdef enum:
    TOKENS = 6
    PANEL = LANES * PANEL_VECTORS

PANEL_ROWS = PANEL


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


cdef void tile(const Word* word, const Operands* p, vf* out, Py_ssize_t out_stride) noexcept nogil:
    """out (TOKENS, PANEL_VECTORS) += activations times weights."""
    cdef const vi* w = p.w
    cdef const uint32_t* a = p.a
    cdef const vf* w_scales = p.w_scales
    cdef const float* a_scales = p.a_scales
    cdef Py_ssize_t stride = p.a_stride
    cdef vf floats[TOKENS][PANEL_VECTORS]
    cdef vi sums[TOKENS][PANEL_VECTORS]
    cdef vi weights[PANEL_VECTORS]
    cdef vi x
    cdef vf* target
    cdef int _group, _step, t, v, groups = p.groups, steps = p.steps
    for _group in range(groups):
        for t in range(TOKENS):
            for v in range(PANEL_VECTORS):
                floats[t][v], sums[t][v] = splat(0), splat_bits(0)
        for _step in range(steps):
            for v in range(PANEL_VECTORS):
                weights[v] = w[v]
            for t in range(TOKENS):
                x = splat_bits(a[t * stride])
                for v in range(PANEL_VECTORS):
                    if Word is OneFloat:
                        floats[t][v] = multiply_add(from_bits(weights[v]), from_bits(x), floats[t][v])
                    elif Word is TwoShorts:
                        sums[t][v] = pinned(sums[t][v] + dot_shorts(weights[v], x))
                    else:  # groups are short enough that 16 bits cannot overflow
                        sums[t][v] = pinned(add_shorts(sums[t][v], dot_bytes(weights[v], x)))
            w += PANEL_VECTORS
            a += 1
        for t in range(TOKENS):
            for v in range(PANEL_VECTORS):
                target = &out[t * out_stride + v]
                if Word is OneFloat:
                    target[0] = target[0] + floats[t][v]
                else:
                    if Word is FourBytes:
                        sums[t][v] = dot_shorts(sums[t][v], splat_bits(0x10001))
                    target[0] = multiply_add(to_float(sums[t][v]) * w_scales[v], splat(a_scales[t]), target[0])
        w_scales += PANEL_VECTORS
        a_scales += TOKENS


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
