/* The loops on AVX-512 F, BW and DQ. */
#include "cpu/loops/loops.h"

#ifdef __AVX512BW__
#include "cpu/loops/avx512.h"

/* As in avx2.c. */
static inline vector multiply_add(vector sum, vector a, vector b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#define LOOPS aw_avx512_loops
#include "cpu/loops/template.h"
#else
const aw_loops aw_avx512_loops = {0};
#endif
