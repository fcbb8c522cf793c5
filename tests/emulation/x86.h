/* AVX-512, VNNI and AMX on a processor with AVX2: from SIMDe where it has them, else as Intel's manual states them.
 * EMULATE_512, EMULATE_VNNI and EMULATE_AMX say which the kernels are to see. */
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

typedef union { __m512 floats; __m512i ints; __m256 f8[2]; __m256i i8[2]; __m128i i4[4]; float f[16]; } Halves;
#define BY_HALVES(name, In, from, Out, to, step) \
    static inline Out name(In v) { Halves a, r; memcpy(&a, &v, sizeof v); \
        for (int k = 0; k < 2; k++) r.to[k] = step(a.from[k]); Out out; memcpy(&out, &r, sizeof out); return out; }
#define TO_HALF(v) _mm256_cvtps_ph(v, 8)
#define TO_EVEN(v) _mm256_round_ps(v, 8)
BY_HALVES(wide_from_half, __m256i, i4, __m512, f8, _mm256_cvtph_ps)
BY_HALVES(wide_to_half, __m512, f8, __m256i, i4, TO_HALF)
BY_HALVES(wide_to_float, __m512i, i8, __m512, f8, _mm256_cvtepi32_ps)
BY_HALVES(wide_to_int, __m512, f8, __m512i, i8, _mm256_cvtps_epi32)
BY_HALVES(wide_round, __m512, f8, __m512, f8, TO_EVEN)
static inline float wide_sum(__m512 v) { for (int n = 8; n; n /= 2) for (int i = 0; i < n; i++) v[i] += v[i + n]; return v[0]; }
static inline float wide_max(__m512 v) { for (int i = 1; i < 16; i++) v[0] = fmaxf(v[0], v[i]); return v[0]; }
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_roundscale_ps
#undef _mm512_madd_epi16
#define _mm512_cvtph_ps wide_from_half
#define _mm512_cvtps_ph(v, mode) wide_to_half(v)
#define _mm512_cvtepi32_ps wide_to_float
#define _mm512_cvtps_epi32 wide_to_int
#define _mm512_roundscale_ps(v, mode) wide_round(v)
#define _mm512_reduce_add_ps wide_sum
#define _mm512_reduce_max_ps wide_max
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

static _Thread_local struct { uint8_t palette, reserved[15]; uint16_t bytes[16]; uint8_t rows[16]; } tile_shapes;
static _Thread_local union { uint8_t u[16][64]; int8_t s[16][64]; int32_t sums[16][16]; } tile_data[8];
static inline void move_tile(int t, const void *base, size_t stride, int store) {
    if (tile_shapes.palette != 1 || !tile_shapes.rows[t]) abort();
    for (int row = 0; row < tile_shapes.rows[t]; row++) {
        char *place = (char *)base + row * stride;
        memcpy(store ? place : (char *)tile_data[t].u[row], store ? (char *)tile_data[t].u[row] : place, tile_shapes.bytes[t]);
    }
}
static inline void multiply_tiles(int c, int a, int b) {
    if (tile_shapes.rows[c] != tile_shapes.rows[a] || tile_shapes.bytes[a] != 4 * tile_shapes.rows[b] ||
        tile_shapes.bytes[b] != tile_shapes.bytes[c]) abort();
    for (int m = 0; m < tile_shapes.rows[c]; m++)
        for (int k = 0; k < tile_shapes.bytes[a]; k++)
            for (int n = 0; n < tile_shapes.bytes[c] / 4; n++)
                tile_data[c].sums[m][n] += tile_data[a].u[m][k] * tile_data[b].s[k / 4][4 * n + k % 4];
}
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbusd
#define _tile_loadconfig(shapes) memcpy(&tile_shapes, shapes, 64)
#define _tile_zero(t) memset(&tile_data[t], 0, sizeof tile_data[t])
#define _tile_loadd(t, base, stride) move_tile(t, base, stride, 0)
#define _tile_stored(t, base, stride) move_tile(t, base, stride, 1)
#define _tile_dpbusd multiply_tiles

#ifdef EMULATE_512
#define __AVX512F__ 1
#define NO_REGISTER_HINTS
#endif
#ifdef EMULATE_VNNI
#define __AVXVNNI__ 1
#endif
#ifdef EMULATE_AMX
#define __AMX_INT8__ 1
#endif
