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

enum { LANES = 8, REGISTERS = 16, DOT_ROWS = 6, MOST_FOR_DOTS = 48, NEAR_BYTES = 384 };
enum { PANEL_VECTORS = 4, TILE_ROWS = 3, NARROW_ROWS = 2 };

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

static inline vector shift_bytes(vector pairs, bool high, int shift) {
    return (vector)_mm256_maddubs_epi16(_mm256_set1_epi16((short)(1 << shift << 8 * high)),
                                        (__m256i)pairs);
}

static inline vector larger_bytes(vector a, vector b) {
    return (vector)_mm256_max_epu8((__m256i)a, (__m256i)b);
}

/* Given a plain load, gcc repeats it for each use, or spills it. */
static inline vector load_once(const char *from) {
    return (vector)_mm256_lddqu_si256((const __m256i *)from);
}

static inline void zip(int bytes, vector first, vector second, vector out[2]) {
    const __m256i a = (__m256i)first;
    const __m256i b = (__m256i)second;
    out[0] = (vector)(bytes == 2   ? _mm256_unpacklo_epi16(a, b)
                      : bytes == 4 ? _mm256_unpacklo_epi32(a, b)
                                   : _mm256_permute2x128_si256(a, b, 0x20));
    out[1] = (vector)(bytes == 2   ? _mm256_unpackhi_epi16(a, b)
                      : bytes == 4 ? _mm256_unpackhi_epi32(a, b)
                                   : _mm256_permute2x128_si256(a, b, 0x31));
}

static inline quad sum_quads(vector v) {
    return _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
}

#define SUMS_NUMBERS
#define LOOPS aw_avx2_loops
#include "cpu/loops/template.h"
#else
const aw_loops aw_avx2_loops = {0};
#endif
