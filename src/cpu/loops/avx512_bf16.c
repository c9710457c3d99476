/* The loops on AVX-512's bf16 dot product, which takes two terms a lane and needs no widening. It
 * reads subnormal factors as zero. */
#include "cpu/loops/loops.h"

#ifdef __AVX512BF16__
#include "cpu/loops/avx512.h"

/* As in avx2.c. */
static inline vector multiply_add(vector sum, vector a, vector b) {
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#define LOOPS aw_avx512_bf16_loops
#define GENERAL_LOOPS aw_avx512_loops
#include "cpu/loops/template.h"
#else
const aw_loops aw_avx512_bf16_loops = {0};
#endif
