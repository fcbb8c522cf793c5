/* Integer dot products, as part of simd.h.
 *
 * add_short_dots(sum, a, b)  adds, in each lane, two products of int16
 * add_byte_dots(sum, u, s)   adds, in each lane, four products of uint8 and int8. Either u is at most
 *                            BYTE_TOP, or it is an int8 plus BYTE_BIAS and, unless WIDE_SUMS, |s| <= 64.
 * byte_total(sum, factor)    such a sum as int32, times a factor. Unless WIDE_SUMS, it was kept as two
 *                            int16, which may wrap on the way but must fit in the end.
 * tile_dots(w, a, stride, out)  with HAS_TILES: a whole tile of byte sums, over shape_tiles(steps) words */

#if LANES > 4 && (defined(__AVX512VNNI__) || defined(__AVXVNNI__))
#define BYTE_TOP 255
#define WIDE_SUMS 1
#if LANES == 16
#define VNNI(name) _mm512_##name##_epi32
#else
#define VNNI(name) _mm256_##name##_avx_epi32
#endif
INLINE vi add_short_dots(vi sum, vi a, vi b) { return (vi)VNNI(dpwssd)((x86_int)sum, (x86_int)a, (x86_int)b); }
INLINE vi add_byte_dots(vi sum, vi u, vi s) { return (vi)VNNI(dpbusd)((x86_int)sum, (x86_int)u, (x86_int)s); }

#elif LANES > 4
#define BYTE_TOP 127
#define WIDE_SUMS 0
#if LANES == 8 /* spelled out, so that a tile's sums stay in their registers, of which it needs every one */
#define ADD_TO(sum, Lanes, instruction, term) __asm__(instruction " %1, %0, %0" : "+x"(sum) : "x"(term))
#else
#define ADD_TO(sum, Lanes, instruction, term) sum = (vi)((Lanes)sum + (Lanes)term)
#endif
INLINE vi add_short_dots(vi sum, vi a, vi b) {
    ADD_TO(sum, vi, "vpaddd", X86(madd_epi16)((x86_int)a, (x86_int)b));
    return sum;
}
INLINE vi add_byte_dots(vi sum, vi u, vi s) {
    ADD_TO(sum, vunsigned_short, "vpaddw", X86(maddubs_epi16)((x86_int)u, (x86_int)s));
    return sum;
}
INLINE vi byte_total(vi sum, uint32_t factor) { return (vi)X86(madd_epi16)((x86_int)sum, X86(set1_epi16)(factor)); }

#elif defined(__aarch64__)
#define BYTE_TOP 127
#define WIDE_SUMS 1
INLINE vi add_short_dots(vi sum, vi a, vi b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sum + (vi)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
INLINE vi add_byte_dots(vi sum, vi u, vi s) {
    int8x16_t x = (int8x16_t)u, y = (int8x16_t)s;
#if defined(__ARM_FEATURE_DOTPROD)
    return (vi)vdotq_s32((int32x4_t)sum, x, y);
#else
    return (vi)vpadalq_s16((int32x4_t)sum, vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y)));
#endif
}

#else
#define BYTE_TOP 127
#define WIDE_SUMS 0
INLINE vi add_short_dots(vi sum, vi a, vi b) {
    return sum + (vi)(((vsigned)(a << 16) >> 16) * ((vsigned)(b << 16) >> 16)) + (vi)(((vsigned)a >> 16) * ((vsigned)b >> 16));
}
INLINE vi add_byte_dots(vi sum, vi u, vi s) {
    vshort even = ((vshort)u & 255) * ((vshort)shift_shorts(s, 8) >> 8);
    return (vi)((vunsigned_short)sum + (vunsigned_short)(even + (vshort)shift_shorts(u, -8) * ((vshort)s >> 8)));
}
INLINE vi byte_total(vi sum, uint32_t factor) { return add_short_dots(splat_bits(0), sum, splat_bits(factor * 0x10001)); }
#endif

#if defined(__aarch64__)
#define BYTE_BIAS 0
#else
#define BYTE_BIAS 128
#endif
INLINE vi negated_byte_sums(vi sum) { return WIDE_SUMS ? -sum : (vi)-(vunsigned_short)sum; }
#if WIDE_SUMS
INLINE vi byte_total(vi sum, uint32_t factor) { return sum * factor; }
#endif

#if defined(__AMX_INT8__)
#define HAS_TILES 1
/* Tiles 0 to 3 hold the sums of 6 tokens by 16 rows, tile 4 the tokens, and 5 and 6 the weights in turn. */
INLINE void shape_tiles(int steps) {
    struct { uint8_t palette, reserved[15]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {
        1, {0}, {64, 64, 64, 64, 4 * steps, 64, 64}, {6, 6, 6, 6, 6, steps, steps}};
    __asm__ volatile("" : : "r"(&shapes) : "memory");
    _tile_loadconfig(&shapes);
}
#define TILE_DOT(sums, weights) \
    _tile_zero(sums); _tile_loadd(weights, (const vi *)w + sums, 256); _tile_dpbusd(sums, 4, weights)
INLINE void tile_dots(const void *w, const void *a, size_t stride, void *out) {
    __asm__ volatile("" : : "r"(w), "r"(a), "r"(out) : "memory"); /* the intrinsics do not say what they read */
    _tile_loadd(4, a, 4 * stride);
    TILE_DOT(0, 5); TILE_DOT(1, 6); TILE_DOT(2, 5); TILE_DOT(3, 6);
    _tile_stored(0, (vi *)out, 256); _tile_stored(1, (vi *)out + 1, 256);
    _tile_stored(2, (vi *)out + 2, 256); _tile_stored(3, (vi *)out + 3, 256);
}
#else
#define HAS_TILES 0
#define shape_tiles(steps)
#define tile_dots(w, a, stride, out)
#endif
