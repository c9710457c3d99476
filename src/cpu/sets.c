#include "cpu/sets.h"

#ifdef __x86_64__
#include <cpuid.h>

typedef struct answer {
    unsigned a, b, c, d;
} answer;

/* Zeros for a leaf that the processor lacks. */
static answer ask(unsigned leaf, unsigned subleaf) {
    answer given = {0};
    __get_cpuid_count(leaf, subleaf, &given.a, &given.b, &given.c, &given.d);
    return given;
}

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* The registers that the operating system keeps across a switch of threads. */
static unsigned saved_registers(void) {
    unsigned low;
    unsigned high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

unsigned aw_cpu_sets(void) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xE6, BF16_BIT = 1 << 5 };
    const answer extended = ask(7, 0);
    if (!has_all(ask(1, 0).c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) ||
        !has_all(extended.b, bit_AVX2) || !has_all(saved_registers(), YMM_STATE)) {
        return 0;
    }
    if (!has_all(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ) ||
        !has_all(saved_registers(), ZMM_STATE)) {
        return AW_CPU_AVX2;
    }
    if (extended.a < 1 || !has_all(ask(7, 1).a, BF16_BIT)) {
        return AW_CPU_AVX2 | AW_CPU_AVX512;
    }
    const bool amd = ask(0, 0).b == signature_AMD_ebx;
    return AW_CPU_AVX2 | AW_CPU_AVX512 | AW_CPU_AVX512_BF16 | (amd ? AW_CPU_QUICK_BF16 : 0);
}
#else
unsigned aw_cpu_sets(void) { return 0; }
#endif
