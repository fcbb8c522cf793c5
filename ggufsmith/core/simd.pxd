# The vector layer of simd.h. Cython takes `vf` and `vi` for scalars, so it passes operators through to C.
from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memcpy


cdef extern from "simd.h" nogil:
    enum:
        LANES
        PANEL_VECTORS
        BYTE_BIAS
        BYTE_TOP
        WIDE_SUMS
        HAS_TILES
    ctypedef float vf
    ctypedef unsigned int vi

    long atomic_get(long* p)
    void atomic_set(long* p, long x)
    void atomic_add(long* p, long x)
    bint atomic_replace(long* p, long old, long x)
    void relax()

    vf splat(float x)
    vi splat_bits(uint32_t x)
    vf load(const void* p)
    vi load_shorts(const void* p)
    void store(void* p, vf v)
    void store_shorts(void* p, vi v)
    void store_bytes(void* p, vi v)
    vf load_halves(const void* p)
    void prefetch(const void* p)
    void prefetch_near(const void* p)
    void transpose(uint8_t** rows, size_t offset, vi* out)

    vi bits_of(vf v)
    vf from_bits(vi v)
    vf to_float(vi v)
    vi to_int(vf v)
    vf from_half(vi h)
    vi to_half(vf v)

    vf multiply_add(vf a, vf b, vf c)
    vf minimum(vf a, vf b)
    vf maximum(vf a, vf b)
    vf absolute(vf v)
    vf square_root(vf v)
    vf nearest(vf v)
    vf nearest_within(vf v, int low, int high)
    vf if_less(vf a, vf b, vf yes, vf no)
    float lane_sum(vf v)
    float first_lane(vf v)
    float lane_max(vf v)

    vi pinned(vi v)
    vi below(vi a, vi b)
    vi look_up(const uint8_t* table, vi index)
    vi look_up_words(const uint32_t* table, vi index)
    vi least_of(vi a, vi b)
    vi shift_shorts(vi v, int up)
    vi add_short_dots(vi sum, vi a, vi b)
    vi add_byte_dots(vi sum, vi u, vi s)
    vi negated_byte_sums(vi sum)
    vi add_to_bytes(vi v, uint8_t x)
    vi byte_total(vi sum, uint32_t factor)
    void shape_tiles(int steps)
    void tile_dots(const void* w, const void* a, size_t stride, void* out)


cdef inline vf load_some(const float* p, Py_ssize_t left, float fill) noexcept nogil:
    """Load a vector, of which only `left` lanes may exist."""
    cdef vf tail
    if left >= LANES:
        return load(p)
    tail = splat(fill)
    if left > 0:
        memcpy(&tail, p, 4 * left)
    return tail


cdef inline void store_some(float* p, Py_ssize_t left, vf v) noexcept nogil:
    cdef vf tail
    if left >= LANES:
        store(p, v)
    elif left > 0:
        tail = v
        memcpy(p, &tail, 4 * left)


cdef inline vf clamp(vf v, float low, float high) noexcept nogil:
    return minimum(maximum(v, splat(low)), splat(high))


cdef inline vf quotient(vf a, vf b) noexcept nogil:
    """a / b, and 0 where b is too small to divide by."""
    return if_less(absolute(b), splat(1e-30), splat(0), a / b)


cdef inline vf exponential(vf x) noexcept nogil:
    """exp(x) to 3 parts in 10 million, with x held to the range of normal results."""
    cdef vf t = clamp(x, -87, 88)
    cdef vf n = nearest(t * splat(1.4426950408889634))
    cdef vf r = multiply_add(n, splat(2.1219444005469057e-4), multiply_add(n, splat(-0.693359375), t))
    cdef vf p = multiply_add(r, splat(1.0 / 720), splat(1.0 / 120))
    p = multiply_add(p, r, splat(1.0 / 24))
    p = multiply_add(p, r, splat(1.0 / 6))
    p = multiply_add(p, r, splat(0.5))
    p = multiply_add(p, r, splat(1))
    p = multiply_add(p, r, splat(1))
    return p * from_bits((to_int(n) + 127) << 23)
