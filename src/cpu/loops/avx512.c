/* The loops on AVX-512 F, BW and DQ. */
#include "cpu/loops/loops.h"

#ifdef __AVX512BW__
#include "cpu/loops/avx512.h"

/* As in avx2.c. */
static inline vector multiply_add(vector sum, vector a, vector b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#define LOOKS_UP_INT4

/* Lane q holds q - z. The mask keeps bytes that aw_int4_pack did not write within the table. */
static inline vector int4_table(unsigned z) {
    static const float differences[] = {-15, -14, -13, -12, -11, -10, -9, -8, -7, -6, -5,
                                        -4,  -3,  -2,  -1,  0,   1,   2,  3,  4,  5,  6,
                                        7,   8,   9,   10,  11,  12,  13, 14, 15};
    return _mm512_loadu_ps(differences + (~z & 15));
}

static inline void look_up_int4(const char *unit, vector table, vector numbers[2]) {
    /* Lanes p and 8 + p take value p. The look-up reads only their lowest four bits. */
    const __m512i places =
        _mm512_setr_epi32(0x0100, 0x0302, 0x0504, 0x0706, 0x0908, 0x0B0A, 0x0D0C, 0x0F0E, 0x0100,
                          0x0302, 0x0504, 0x0706, 0x0908, 0x0B0A, 0x0D0C, 0x0F0E);
    const __m512i values = _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_quad(unit)), places);
    const __m512i codes = _mm512_srlv_epi32(
        values, _mm512_setr_epi32(0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4));
    numbers[0] = _mm512_permutexvar_ps(codes, table);
    numbers[1] = _mm512_permutexvar_ps(_mm512_srli_epi32(codes, 8), table);
}

#define SUMS_NUMBERS
#define LOOPS aw_avx512_loops
#include "cpu/loops/template.h"
#else
const aw_loops aw_avx512_loops = {0};
#endif
