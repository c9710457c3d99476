/* The primitives that AVX-512 has with and without its bf16 instructions. */
#include "cpu/loops/loops.h"

#include <immintrin.h>

typedef __m512 vector;
typedef __m128 quad;

enum { LANES = 16, REGISTERS = 32, DOT_ROWS = 6, PANEL_ROWS = 12, NEAR_BYTES = 1024 };

static inline vector widen(aw_dtype dtype, const char *from) {
    const __m256i bits = _mm256_loadu_si256((const __m256i *)from);
    if (dtype == AW_F16) {
        return _mm512_cvtph_ps(bits);
    }
    /* One permutation, where widening and shifting would take two turns from the FMA units. */
    const __m512i places = _mm512_slli_epi32(
        _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0), 16);
    return (vector)_mm512_maskz_permutexvar_epi16(0xAAAAAAAAU, places,
                                                  _mm512_castsi256_si512(bits));
}

#include "cpu/loops/bf16.h"

/* The processor's own conversion to bf16 would flush subnormals. */
static inline void narrow(aw_dtype dtype, vector values, char *to) {
    _mm256_storeu_si256((__m256i *)to,
                        dtype == AW_F16
                            ? _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT)
                            : _mm512_cvtepi32_epi16((__m512i)round_to_bf16(values)));
}

static inline void split_f16(vector words, vector halves[2]) {
    halves[0] = _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)words));
    halves[1] = _mm512_cvtph_ps(_mm512_cvtepi32_epi16(_mm512_srli_epi32((__m512i)words, 16)));
}

static inline __m128i load_quad(const char *from) { return _mm_loadu_si128((const __m128i *)from); }

static inline vector extend_bytes(const char *from) {
    return (vector)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)from));
}

/* Lane q holds q - z. */
typedef vector zero_point;

static inline zero_point zero_point_of(int z) {
    static const float differences[AW_ZERO_POINTS + 15] = {
        -31, -30, -29, -28, -27, -26, -25, -24, -23, -22, -21, -20, -19, -18, -17, -16,
        -15, -14, -13, -12, -11, -10, -9,  -8,  -7,  -6,  -5,  -4,  -3,  -2,  -1,  0,
        1,   2,   3,   4,   5,   6,   7,   8,   9,   10,  11,  12,  13,  14,  15};
    return _mm512_loadu_ps(differences + (AW_ZERO_POINTS - 1 - z));
}

static inline vector load_int4(const char *unit) {
    /* Lanes p and 8 + p take value p. The look-up reads only their lowest four bits. */
    const __m512i places =
        _mm512_setr_epi32(0x0100, 0x0302, 0x0504, 0x0706, 0x0908, 0x0B0A, 0x0D0C, 0x0F0E, 0x0100,
                          0x0302, 0x0504, 0x0706, 0x0908, 0x0B0A, 0x0D0C, 0x0F0E);
    const __m512i values = _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_quad(unit)), places);
    return (vector)_mm512_srlv_epi32(
        values, _mm512_setr_epi32(0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4));
}

static inline vector widen_int4(vector unit, int part, zero_point zero) {
    return _mm512_permutexvar_ps(part ? _mm512_srli_epi32((__m512i)unit, 8) : (__m512i)unit, zero);
}

static const vector fp4_numbers = {AW_SIXTEEN(AW_E2M1, 0)};

static inline void widen_fp4(const char *unit, vector numbers[2]) {
    const vector codes = load_int4(unit);
    numbers[0] = widen_int4(codes, 0, fp4_numbers);
    numbers[1] = widen_int4(codes, 1, fp4_numbers);
}

static inline void split_fp4(vector words, vector numbers[8]) {
    for (unsigned i = 0; i < 8; i++) {
        numbers[i] = _mm512_permutexvar_ps(_mm512_srli_epi32((__m512i)words, 4 * i), fp4_numbers);
    }
}

/* As in avx2.c. */
static inline vector load_to_all(const float *from) {
    vector all;
    __asm__("vbroadcastss %1, %0" : "=v"(all) : "m"(*from));
    return all;
}

static inline vector load_quads(const char *from, int64_t step, int64_t pair_step) {
    __m512i quads = _mm512_castsi128_si512(load_quad(from));
    quads = _mm512_inserti32x4(quads, load_quad(from + step), 1);
    quads = _mm512_inserti32x4(quads, load_quad(from + pair_step), 2);
    return (vector)_mm512_inserti32x4(quads, load_quad(from + pair_step + step), 3);
}

static inline void interleave(vector a, vector b, vector out[2]) {
    out[0] = _mm512_unpacklo_ps(a, b);
    out[1] = _mm512_unpackhi_ps(a, b);
}

static inline void pair_up(vector a, vector b, vector out[2]) {
    out[0] = _mm512_shuffle_ps(a, b, 0x44);
    out[1] = _mm512_shuffle_ps(a, b, 0xEE);
}

static inline quad sum_quads(vector v) {
    const __m256 half = _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}
