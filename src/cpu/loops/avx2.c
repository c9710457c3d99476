/* The loops on AVX2, FMA and F16C. */

/* Or gcc moves the sums of `dots` between registers, which is a sixth of its instructions. Before
 * version 12, the pragma would also undo the build's other flags. */
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("no-tree-coalesce-vars")
#endif

#include "cpu/loops/loops.h"

#ifdef __AVX2__
#include <immintrin.h>

typedef __m256 vector;
typedef __m128 quad;

enum { LANES = 8, REGISTERS = 16, DOT_ROWS = 6, PANEL_ROWS = 6, NEAR_BYTES = 384 };

/* Given the intrinsic, gcc moves sums between registers, and then runs out of them. */
static inline vector multiply_add(vector sum, vector a, vector b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

static inline vector widen(aw_dtype dtype, const char *from) {
    const __m128i bits = _mm_loadu_si128((const __m128i *)from);
    if (dtype == AW_F16) {
        return _mm256_cvtph_ps(bits);
    }
    /* The load fills both halves, so one shuffle within each does it all. */
    const __m256i places = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1,
                                             0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
    return (vector)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bits), places);
}

#define UNPACKS_BF16

/* The low or high four of every eight terms, out of 2 LANES. Load and all, that is one instruction.
 * Given the intrinsics, a compiler may hold the load in a register that the sums need. */
static inline vector unpack_bf16(const char *from, bool high) {
    const __m256i_u *bits = (const __m256i_u *)from;
    vector terms;
    if (high) {
        __asm__ volatile("vpunpckhwd %2, %1, %0" : "=x"(terms) : "x"((vector){0}), "m"(*bits));
    } else {
        __asm__ volatile("vpunpcklwd %2, %1, %0" : "=x"(terms) : "x"((vector){0}), "m"(*bits));
    }
    return terms;
}

/* Words whose high halves are 0, as 16-bit values. */
static inline __m128i low_halves(__m256i words) {
    return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

#include "cpu/loops/bf16.h"

static inline void narrow(aw_dtype dtype, vector values, char *to) {
    _mm_storeu_si128((__m128i *)to, dtype == AW_F16
                                        ? _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)
                                        : low_halves((__m256i)round_to_bf16(values)));
}

static inline void split_f16(vector words, vector halves[2]) {
    halves[0] = _mm256_cvtph_ps(low_halves((__m256i)words & _mm256_set1_epi32(0xFFFF)));
    halves[1] = _mm256_cvtph_ps(low_halves(_mm256_srli_epi32((__m256i)words, 16)));
}

static inline vector extend_bytes(const char *from) {
    return (vector)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
}

/* Under the exponent of 2^(23 - 4 i), the bits of nibble i count in ones where they lie. So a mask
 * gives that power plus q, from which the power plus z is taken. */
typedef const vector *zero_point;

#define EIGHT_TIMES(v)                                                                             \
    { v, v, v, v, v, v, v, v }
#define OFFSET(z, i) EIGHT_TIMES((1 << (23 - 4 * (i))) + (z))
#define ZERO_POINT(z)                                                                              \
    { OFFSET(z, 0), OFFSET(z, 1), OFFSET(z, 2), OFFSET(z, 3) }

static inline zero_point zero_point_of(int z) {
    static const vector table[AW_ZERO_POINTS][4] = {AW_SIXTEEN(ZERO_POINT, 0), ZERO_POINT(16)};
    return table[z];
}

static inline vector load_int4(const char *unit) {
    const __m256i values = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)unit));
    return (vector)(values | _mm256_set1_epi32(0xFF << 23));
}

/* Given the operators, gcc reads the table ahead of the loop, and spills the sums to make room. */
static inline vector widen_int4(vector unit, int part, zero_point zero) {
    const __m256i mask = _mm256_set1_epi32((127 + 23 - 4 * part) << 23 | 15 << 4 * part);
    vector numbers;
    __asm__ volatile("vandps %2, %1, %0" : "=x"(numbers) : "x"(unit), "x"(mask));
    __asm__ volatile("vsubps %1, %0, %0" : "+x"(numbers) : "m"(zero[part]));
    return numbers;
}

/* Given the intrinsic, gcc may load first and then broadcast, which takes a shuffle's turn. */
static inline vector load_to_all(const float *from) {
    vector all;
    __asm__("vbroadcastss %1, %0" : "=x"(all) : "m"(*from));
    return all;
}

static inline vector load_quads(const char *from, int64_t step, int64_t pair_step) {
    (void)pair_step;
    return (vector)_mm256_inserti128_si256(
        _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)from)),
        _mm_loadu_si128((const __m128i *)(from + step)), 1);
}

/* Of the low nibble of each byte. Two look-ups give the two bytes of its bf16. In each half of the
 * vector, numbers[0] and [1] are of the even and odd bytes below 8, and [2] and [3] of the rest. */
static inline void look_up_fp4(__m256i bytes, vector numbers[4]) {
    const __m256i lows = _mm256_set1_epi64x((int64_t)0xC0804000C0800000);
    const __m256i highs = _mm256_broadcastsi128_si256(
        _mm_set_epi64x((int64_t)0xC0C0C0C0BFBFBF80, 0x404040403F3F3F00));
    const __m256i codes = bytes & _mm256_set1_epi8(15);
    const __m256i low = _mm256_shuffle_epi8(lows, codes);
    const __m256i high = _mm256_shuffle_epi8(highs, codes);
    const __m256i first = _mm256_unpacklo_epi8(low, high);
    const __m256i second = _mm256_unpackhi_epi8(low, high);
    numbers[0] = (vector)_mm256_slli_epi32(first, 16);
    numbers[1] = (vector)(first & _mm256_set1_epi32(~0xFFFF));
    numbers[2] = (vector)_mm256_slli_epi32(second, 16);
    numbers[3] = (vector)(second & _mm256_set1_epi32(~0xFFFF));
}

#define REORDERS_FP4

/* Of each 16 columns, one vector has 0 to 3 and 8 to 11, and the next has the others. */
static inline void widen_fp4(const char *unit, vector numbers[4]) {
    const __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)unit));
    vector found[4];
    look_up_fp4(_mm256_srlv_epi64(both, _mm256_setr_epi64x(0, 0, 4, 4)), found);
    numbers[0] = found[0];
    numbers[1] = found[2];
    numbers[2] = found[1];
    numbers[3] = found[3];
}

static inline void order_as_fp4(float *terms) {
    const vector first = _mm256_loadu_ps(terms);
    const vector second = _mm256_loadu_ps(terms + LANES);
    _mm256_storeu_ps(terms, _mm256_permute2f128_ps(first, second, 0x20));
    _mm256_storeu_ps(terms + LANES, _mm256_permute2f128_ps(first, second, 0x31));
}

static inline void split_fp4(vector words, vector numbers[8]) {
    /* The low halves of four words, and then their high halves, so that each ends in its lane. */
    const __m256i places = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i bytes = _mm256_shuffle_epi8((__m256i)words, places);
    vector found[2][4];
    look_up_fp4(bytes, found[0]);
    look_up_fp4(_mm256_srli_epi32(bytes, 4), found[1]);
    for (int i = 0; i < 8; i++) {
        numbers[i] = found[i % 2][i / 2];
    }
}

static inline void interleave(vector a, vector b, vector out[2]) {
    out[0] = _mm256_unpacklo_ps(a, b);
    out[1] = _mm256_unpackhi_ps(a, b);
}

static inline void pair_up(vector a, vector b, vector out[2]) {
    out[0] = _mm256_shuffle_ps(a, b, 0x44);
    out[1] = _mm256_shuffle_ps(a, b, 0xEE);
}

static inline quad sum_quads(vector v) {
    return _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
}

#define LOOPS aw_avx2_loops
#include "cpu/loops/template.h"
#else
const aw_loops aw_avx2_loops = {0};
#endif
