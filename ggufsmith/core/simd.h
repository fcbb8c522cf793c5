/* The vector layer: LANES 32-bit lanes, with C's operators on them (GCC and Clang vector types).
 * Only what operators cannot say is defined here, once for each instruction set. */
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#define PANEL_VECTORS 4 /* a matrix tile is 6 tokens by this many vectors, in 32 registers */
#elif defined(__AVX2__)
#define LANES 8
#define PANEL_VECTORS 2
#elif defined(__aarch64__)
#define LANES 4
#define PANEL_VECTORS 4
#else
#define LANES 4
#define PANEL_VECTORS 2
#endif

#define INLINE static inline __attribute__((always_inline))
#define EACH_LANE for (int i = 0; i < LANES; i++)

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef uint32_t vi __attribute__((vector_size(4 * LANES)));
typedef int32_t vsigned __attribute__((vector_size(4 * LANES)));
typedef int16_t vshort __attribute__((vector_size(4 * LANES)));
typedef uint16_t vunsigned_short __attribute__((vector_size(4 * LANES)));
typedef uint8_t vbyte __attribute__((vector_size(4 * LANES)));
typedef int16_t vhalf_width __attribute__((vector_size(2 * LANES)));
typedef int8_t vquarter_width __attribute__((vector_size(LANES)));

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vi splat_bits(uint32_t x) { return x + (vi){0}; }
INLINE vf load(const void *p) { vf v; memcpy(&v, p, sizeof v); return v; }
INLINE void store(void *p, vf v) { memcpy(p, &v, sizeof v); }
INLINE vi load_shorts(const void *p) { /* each in the low half of a lane */
    vhalf_width v;
    memcpy(&v, p, sizeof v);
    return __builtin_convertvector(v, vi);
}
INLINE float first_lane(vf v) { return v[0]; }
INLINE vi bits_of(vf v) { return (vi)v; }
INLINE vf from_bits(vi v) { return (vf)v; }
INLINE vf to_float(vi v) { return __builtin_convertvector((vsigned)v, vf); }
INLINE vi to_int(vf v) { return (vi)__builtin_convertvector(v, vsigned); } /* toward zero */
INLINE vf absolute(vf v) { return (vf)((vi)v & 0x7fffffff); }
INLINE vi below(vi a, vi b) { return (vi)((vsigned)a < (vsigned)b); } /* -1 or 0 */
INLINE vi shift_shorts(vi v, int up) { return (vi)(up > 0 ? (vunsigned_short)v << up : (vunsigned_short)v >> -up); }
INLINE vi look_up_words(const uint32_t *table, vi index) { EACH_LANE index[i] = table[index[i]]; return index; }
INLINE void prefetch(const void *p) { __builtin_prefetch(p, 0, 2); }
INLINE void prefetch_near(const void *p) { __builtin_prefetch(p, 0, 3); }
INLINE long atomic_get(long *p) { return __atomic_load_n(p, __ATOMIC_ACQUIRE); }
INLINE void atomic_set(long *p, long x) { __atomic_store_n(p, x, __ATOMIC_RELEASE); }
INLINE void atomic_add(long *p, long x) { __atomic_fetch_add(p, x, __ATOMIC_ACQ_REL); }
INLINE int atomic_replace(long *p, long old, long x) { return __sync_bool_compare_and_swap(p, old, x); }
INLINE vi add_to_bytes(vi v, uint8_t x) { return (vi)((vbyte)v + x); }
INLINE vf if_less(vf a, vf b, vf yes, vf no) {
    vi mask = (vi)(a < b);
    return (vf)((mask & (vi)yes) | (~mask & (vi)no));
}

/* multiply_add(a, b, c)   a * b + c
 * nearest                 round to even, for |x| < 2^22
 * nearest_within          the same, held between two whole numbers
 * least_of                the lesser of two unsigned words
 * pinned                  the value, kept in a register so that the compiler does not reorder and spill
 * relax                   wait a moment in a spinning loop
 * from_half, to_half      F16 in the low 16 bits of each lane
 * load_halves             LANES values of F16, side by side
 * look_up(table, index)   each byte of index, 0..15, replaced by that byte of a 16-byte table
 * store_shorts, _bytes    narrow each lane, and store them
 * transpose               out[j][i] = word j of the LANES words at rows[i] + offset */
#if LANES > 4
#include <immintrin.h>
#if LANES == 16
#define X86(name) _mm512_##name
typedef __m512i x86_int;
#else
#define X86(name) _mm256_##name
typedef __m256i x86_int;
#endif
INLINE vf multiply_add(vf a, vf b, vf c) { return X86(fmadd_ps)(a, b, c); }
INLINE vf minimum(vf a, vf b) { return X86(min_ps)(a, b); }
INLINE vf maximum(vf a, vf b) { return X86(max_ps)(a, b); }
INLINE vf square_root(vf v) { return X86(sqrt_ps)(v); }
INLINE vf nearest_within(vf v, int low, int high) { /* integer steps leave the FMA ports free */
    return X86(cvtepi32_ps)(X86(min_epi32)(X86(max_epi32)(X86(cvtps_epi32)(v), X86(set1_epi32)(low)),
                                           X86(set1_epi32)(high)));
}
INLINE vi least_of(vi a, vi b) { return (vi)X86(min_epu32)((x86_int)a, (x86_int)b); }
#ifdef NO_REGISTER_HINTS /* under emulation, a vector fits in no register */
INLINE vi pinned(vi v) { return v; }
#else
INLINE vi pinned(vi v) { __asm__ volatile("" : "+v"(v) : : "memory"); return v; }
#endif
INLINE void relax(void) { _mm_pause(); }
#endif

#if LANES == 16
INLINE vf nearest(vf v) { return _mm512_roundscale_ps(v, 8); }
INLINE vf from_half(vi h) { return _mm512_cvtph_ps((__m256i)__builtin_convertvector(h, vhalf_width)); }
INLINE vf load_halves(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)p)); }
INLINE vi to_half(vf v) {
    return __builtin_convertvector((vhalf_width)_mm512_cvtps_ph(v, 8), vi) & 0xffff;
}
INLINE vi look_up(const uint8_t *table, vi index) {
    return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)),
                                   (__m512i)index);
}
INLINE void transpose(uint8_t *const *rows, size_t offset, vi *out) {
    const vi low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    vi in[16];
    EACH_LANE out[i] = (vi)load(rows[i] + offset);
    for (int stage = 0; stage < 4; stage++) {
        EACH_LANE in[i] = out[i];
        EACH_LANE out[i] = (vi)_mm512_permutex2var_epi32((__m512i)in[i / 2], (__m512i)(i % 2 ? low + 8 : low),
                                                         (__m512i)in[i / 2 + 8]);
    }
}
#elif LANES == 8
INLINE __m128i narrow(vi v) {
    v = (vi)((vsigned)(v << 16) >> 16);
    return _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
}
INLINE vf nearest(vf v) { return _mm256_round_ps(v, 8); }
INLINE vf from_half(vi h) { return _mm256_cvtph_ps(narrow(h)); }
INLINE vf load_halves(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p)); }
INLINE vi to_half(vf v) { return (vi)_mm256_cvtepu16_epi32(_mm256_cvtps_ph(v, 8)); }
INLINE vi look_up(const uint8_t *table, vi index) {
    return (vi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table)),
                                   (__m256i)index);
}
INLINE void store_shorts(void *p, vi v) { _mm_storeu_si128((__m128i *)p, narrow(v)); }
INLINE void store_bytes(void *p, vi v) { _mm_storel_epi64((__m128i *)p, _mm_packs_epi16(narrow(v), narrow(v))); }
INLINE void transpose(uint8_t *const *rows, size_t offset, vi *out) {
    for (int half = 0; half < 2; half++, offset += 16, out += 4) {
        __m256 r[4];
        for (int i = 0; i < 4; i++)
            r[i] = _mm256_loadu2_m128((const float *)(rows[i + 4] + offset), (const float *)(rows[i] + offset));
        __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
        __m256 c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
        out[0] = (vi)_mm256_shuffle_ps(a, b, 0x44), out[1] = (vi)_mm256_shuffle_ps(a, b, 0xee);
        out[2] = (vi)_mm256_shuffle_ps(c, d, 0x44), out[3] = (vi)_mm256_shuffle_ps(c, d, 0xee);
    }
}
#elif defined(__aarch64__)
#include <arm_neon.h>
INLINE vf multiply_add(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf minimum(vf a, vf b) { return vminnmq_f32(a, b); }
INLINE vf maximum(vf a, vf b) { return vmaxnmq_f32(a, b); }
INLINE vf square_root(vf v) { return vsqrtq_f32(v); }
INLINE vf nearest(vf v) { return vrndnq_f32(v); }
INLINE vf nearest_within(vf v, int low, int high) { return nearest(minimum(maximum(v, splat(low)), splat(high))); }
INLINE vi least_of(vi a, vi b) { return vminq_u32(a, b); }
INLINE vi pinned(vi v) { return v; }
INLINE void relax(void) { __asm__ volatile("yield"); }
INLINE vf from_half(vi h) { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(h))); }
INLINE vf load_halves(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)p))); }
INLINE vi to_half(vf v) { return vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(v))); }
INLINE vi look_up(const uint8_t *table, vi index) { return (vi)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)index); }
INLINE void transpose(uint8_t *const *rows, size_t offset, vi *out) {
    vi r[4];
    EACH_LANE r[i] = (vi)load(rows[i] + offset);
    vi a = vzip1q_u32(r[0], r[2]), b = vzip1q_u32(r[1], r[3]), c = vzip2q_u32(r[0], r[2]), d = vzip2q_u32(r[1], r[3]);
    out[0] = vzip1q_u32(a, b), out[1] = vzip2q_u32(a, b), out[2] = vzip1q_u32(c, d), out[3] = vzip2q_u32(c, d);
}
#else
INLINE vf multiply_add(vf a, vf b, vf c) { return a * b + c; }
INLINE vf minimum(vf a, vf b) { return if_less(a, b, a, b); }
INLINE vf maximum(vf a, vf b) { return if_less(b, a, a, b); }
INLINE vf square_root(vf v) { EACH_LANE v[i] = sqrtf(v[i]); return v; }
INLINE vf nearest(vf v) { return v + 0x1.8p23f - 0x1.8p23f; }
INLINE vf nearest_within(vf v, int low, int high) { return nearest(minimum(maximum(v, splat(low)), splat(high))); }
INLINE vi least_of(vi a, vi b) { return b ^ ((a ^ b) & (vi)(a < b)); }
INLINE vi pinned(vi v) { return v; }
INLINE void relax(void) {}
INLINE vf from_half(vi h) { return (vf)((vi)((vf)((h & 0x7fff) << 13) * 0x1p112f) | (h & 0x8000) << 16); }
INLINE vf load_halves(const void *p) { return from_half(load_shorts(p)); }
INLINE vi to_half(vf v) {
    vf size = minimum(absolute(v), splat(65536));
    vi normal = ((vi)size - (112 << 23) + 0xfff + ((vi)size >> 13 & 1)) >> 13;
    vi subnormal = to_int(nearest(minimum(size, splat(0x1p-14f)) * 0x1p24f));
    return (vi)if_less(size, splat(0x1p-14f), (vf)subnormal, (vf)normal) | ((vi)v >> 16 & 0x8000);
}
INLINE vi look_up(const uint8_t *table, vi index) {
    uint8_t *bytes = (uint8_t *)&index;
    for (int i = 0; i < 4 * LANES; i++) bytes[i] = table[bytes[i]];
    return index;
}
INLINE void transpose(uint8_t *const *rows, size_t offset, vi *out) {
    EACH_LANE for (int j = 0; j < LANES; j++) out[j][i] = ((vi)load(rows[i] + offset))[j];
}
#endif

#if LANES == 8
#define ACROSS(name, step)                                                         \
    INLINE float name(vf v) {                                                      \
        __m128 x = step(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));   \
        x = step(x, _mm_movehl_ps(x, x));                                          \
        return step(x, _mm_movehdup_ps(x))[0];                                     \
    }
ACROSS(lane_sum, _mm_add_ps)
ACROSS(lane_max, _mm_max_ps)
#elif LANES == 16
INLINE float lane_sum(vf v) { return _mm512_reduce_add_ps(v); }
INLINE float lane_max(vf v) { return _mm512_reduce_max_ps(v); }
#else
INLINE float lane_sum(vf v) { return (v[0] + v[2]) + (v[1] + v[3]); }
INLINE float lane_max(vf v) { float m = v[0]; EACH_LANE m = v[i] > m ? v[i] : m; return m; }
#endif

#if LANES != 8
INLINE void store_shorts(void *p, vi v) {
    vhalf_width narrow = __builtin_convertvector(v, vhalf_width);
    memcpy(p, &narrow, sizeof narrow);
}
INLINE void store_bytes(void *p, vi v) {
    vquarter_width narrow = __builtin_convertvector(v, vquarter_width);
    memcpy(p, &narrow, sizeof narrow);
}
#endif

#include "dots.h"
