/* See `vectors_portable.h` for what each of these does, and `vectors_avx2.h` for the byte products. */
#include <arm_neon.h>

INLINE Floats choose(Ints condition, Floats yes, Floats no) { return vbslq_f32((uint32x4_t)condition, yes, no); }
INLINE Floats greater(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats lesser(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Words greater_words(Words a, Words b) { return vmaxq_u32(a, b); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Ints nearest_integer(Floats x) { return vcvtnq_s32_f32(x); }
INLINE bool any(Ints condition) { return vmaxvq_u32((uint32x4_t)condition); }

INLINE Words load_pieces(const uint8_t *first, ptrdiff_t stride) { return LOAD(Words, first); }
INLINE Ints load_bytes(const void *bytes) {
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(LOAD(uint32_t, bytes)))));
}
INLINE Ints load_shorts(const void *shorts) { return vmovl_s16(LOAD(int16x4_t, shorts)); }
INLINE Shorts widen_bytes(const void *bytes) { return vmovl_s8(LOAD(int8x8_t, bytes)); }
INLINE Shorts pack_shorts(Ints a, Ints b) { return vuzp1q_s16((int16x8_t)a, (int16x8_t)b); }
INLINE void store_bytes(void *target, Ints a, Ints b) { STORE(target, vmovn_s16(pack_shorts(a, b))); }
INLINE Words pick_bytes(Words x, uint32_t picks) {
    return (Words)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)(LANE_INDEX * 0x04040404 + picks));
}
INLINE Words zip_bytes(Words a, Words b, int upper) {
    return (Words)(upper ? vzip2q_u8((uint8x16_t)a, (uint8x16_t)b) : vzip1q_u8((uint8x16_t)a, (uint8x16_t)b));
}

INLINE Floats from_half(Halves halves) { return vcvt_f32_f16((float16x4_t)halves); }
INLINE Halves to_half(Floats x) { return (Halves)vcvt_f16_f32(x); }
INLINE Halves half_of(Shorts x, int upper) { return (Halves)(upper ? vget_high_s16(x) : vget_low_s16(x)); }

INLINE Ints add_short_products(Ints sums, Shorts a, Shorts b) {
    return sums + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

#ifdef __ARM_FEATURE_DOTPROD
#define HQC_BYTE_PRODUCTS
#define HQC_SPLIT_PRODUCTS /* The levels may be negative too. */
enum { HAS_NARROW_BYTE_SUMS = false, HAS_UNSIGNED_WEIGHTS = false };
INLINE Bytes even_bytes_first(Bytes x) {
    return vqtbl1q_u8(x, (Bytes){0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15});
}
INLINE Ints add_byte_products(Ints sums, Words levels, Words weights) {
    return vdotq_s32(sums, (int8x16_t)levels, (int8x16_t)weights);
}
INLINE Ints widen_byte_sums(Ints sums) { return sums; }
#endif
