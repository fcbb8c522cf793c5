# Checks each operation that simd.h defines for an instruction set against plain arithmetic.
cimport ggufsmith.core.simd as simd
from libc.math cimport fabsf, fmaxf, fminf, rintf, sqrtf
from libc.stdint cimport int8_t, int16_t, uint8_t, uint32_t


cdef union Lanes:
    simd.vf floats
    simd.vi words
    float f[16]
    uint32_t u[16]
    int16_t shorts[32]
    int8_t signed_bytes[64]
    uint8_t bytes[64]


cdef void fill_randomly(Lanes* lanes, uint32_t* seed, int modulus) noexcept:
    cdef int i
    for i in range(64):
        seed[0] = seed[0] * 1664525U + 1013904223U
        lanes.bytes[i] = (seed[0] >> 16) % modulus


cdef int byte_dot(const uint8_t* u, const int8_t* s) noexcept:
    return u[0] * s[0] + u[1] * s[1] + u[2] * s[2] + u[3] * s[3]


cdef dict check_lanes(uint32_t seed):
    cdef Lanes a, b, u, nibbles, x, y, narrow
    cdef Lanes r[16]
    cdef int i, j
    fill_randomly(&a, &seed, 256)
    fill_randomly(&b, &seed, 256)
    fill_randomly(&u, &seed, simd.BYTE_TOP + 1)
    fill_randomly(&nibbles, &seed, 16)
    for i in range(16):
        x.f[i] = a.signed_bytes[i] / 4.0
        y.f[i] = b.bytes[i] + 1
    r[0].floats = simd.multiply_add(x.floats, y.floats, y.floats)
    r[1].floats = simd.square_root(y.floats)
    r[2].floats = simd.minimum(x.floats, y.floats)
    r[3].floats = simd.maximum(x.floats, y.floats)
    r[4].floats = simd.nearest(x.floats)
    r[5].floats = simd.nearest_within(x.floats, -9, 7)
    r[6].words = simd.least_of(a.words, b.words)
    r[7].words = simd.look_up(a.bytes, nibbles.words)
    r[8].floats = simd.from_half(simd.to_half(x.floats * simd.splat(1.0001)))
    simd.store_shorts(&narrow, simd.to_half(x.floats))
    r[9].floats = simd.load_halves(&narrow)
    simd.store_bytes(&r[10], simd.to_int(x.floats * simd.splat(4)))
    r[11].words = simd.add_short_dots(a.words, a.words, nibbles.words)
    r[12].words = simd.byte_total(simd.add_byte_dots(simd.splat_bits(0), u.words, b.words), 16)
    r[13].words = simd.negated_byte_sums(
        simd.add_byte_dots(simd.splat_bits(0), simd.splat_bits(simd.BYTE_BIAS * 0x01010101U), nibbles.words)
    )
    r[13].words = simd.add_byte_dots(r[13].words, simd.add_to_bytes(b.words, simd.BYTE_BIAS), nibbles.words)
    r[13].words = simd.byte_total(r[13].words, 1)
    passed = dict.fromkeys(("arithmetic", "rounding", "tables", "halves", "dots"), True)
    passed["lanes"] = simd.lane_sum(y.floats) == sum([y.f[i] for i in range(simd.LANES)])
    passed["lanes"] &= simd.lane_max(x.floats) == max([x.f[i] for i in range(simd.LANES)])
    for i in range(simd.LANES):
        passed["arithmetic"] &= r[0].f[i] == (x.f[i] + 1) * y.f[i] and fabsf(r[1].f[i] - sqrtf(y.f[i])) < 1e-5
        passed["arithmetic"] &= r[2].f[i] == fminf(x.f[i], y.f[i]) and r[3].f[i] == fmaxf(x.f[i], y.f[i])
        passed["arithmetic"] &= r[6].u[i] == min(a.u[i], b.u[i]) and r[10].signed_bytes[i] == a.signed_bytes[i]
        passed["rounding"] &= r[4].f[i] == rintf(x.f[i]) and r[5].f[i] == fminf(fmaxf(rintf(x.f[i]), -9), 7)
        for j in range(4 * i, 4 * i + 4):
            passed["tables"] &= r[7].bytes[j] == a.bytes[nibbles.bytes[j]]
        passed["halves"] &= r[8].f[i] == r[9].f[i] == x.f[i]
        passed["dots"] &= <int>(r[11].u[i] - a.u[i]) == (
            a.shorts[2 * i] * nibbles.shorts[2 * i] + a.shorts[2 * i + 1] * nibbles.shorts[2 * i + 1]
        ) and <int>r[12].u[i] == 16 * byte_dot(u.bytes + 4 * i, b.signed_bytes + 4 * i)
        passed["dots"] &= <int>r[13].u[i] == byte_dot(nibbles.bytes + 4 * i, b.signed_bytes + 4 * i)
    return passed


cdef dict check_blocks(uint32_t seed):
    cdef Lanes rows[32]
    cdef Lanes tokens[6]
    cdef Lanes out[24]
    cdef uint8_t* starts[16]
    cdef int i, j, step, total
    for i in range(32):
        fill_randomly(&rows[i], &seed, 256)
        fill_randomly(&tokens[i % 6], &seed, 256)
        starts[i % 16] = rows[i % 16].bytes
    passed = {"transposition": True, "tiles": True}
    simd.transpose(starts, 0, <simd.vi*>out)
    for i in range(simd.LANES * simd.LANES):
        passed["transposition"] &= (<uint32_t*>out)[i] == rows[i % simd.LANES].u[i // simd.LANES]
    if simd.HAS_TILES:
        simd.shape_tiles(8)
        simd.tile_dots(rows, tokens, 16, out)
        for i in range(24):
            for j in range(16):
                total = 0
                for step in range(8):
                    total += byte_dot(tokens[i // 4].bytes + 4 * step, rows[4 * step + i % 4].signed_bytes + 4 * j)
                passed["tiles"] &= <int>out[i].u[j] == total
    return passed


def self_test():
    """The kinds of operation that give wrong results."""
    results = [results for seed in range(3) for results in (check_lanes(seed), check_blocks(seed))]
    return sorted({name for passed in results for name in passed if not passed[name]})
