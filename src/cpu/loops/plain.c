/* The loops in plain C, on four floats in whatever registers the target has. */
#include "core/elements.h"
#include "cpu/loops/loops.h"

typedef float vector __attribute__((vector_size(16)));
typedef vector quad;

/* x86-64 without AVX has 16 registers, and needs one for each product. */
enum { LANES = 4, REGISTERS = 16, DOT_ROWS = 4, PANEL_ROWS = 6, NEAR_BYTES = 1024 };

static inline vector multiply_add(vector sum, vector a, vector b) { return sum + a * b; }

static inline vector widen(aw_dtype dtype, const char *from) {
    uint16_t bits[LANES];
    float wide[LANES];
    memcpy(bits, from, sizeof bits);
    for (int i = 0; i < LANES; i++) {
        wide[i] = dtype == AW_BF16 ? aw_bf16_to_float(bits[i]) : aw_f16_to_float(bits[i]);
    }
    return (vector){wide[0], wide[1], wide[2], wide[3]};
}

static inline void narrow(aw_dtype dtype, vector values, char *to) {
    for (int i = 0; i < LANES; i++) {
        aw_store_float(to, dtype, i, values[i]);
    }
}

static inline void split_f16(vector words, vector halves[2]) {
    const vector low = widen(AW_F16, (const char *)&words);
    const vector high = widen(AW_F16, (const char *)&words + 8);
    halves[0] = (vector){low[0], low[2], high[0], high[2]};
    halves[1] = (vector){low[1], low[3], high[1], high[3]};
}

static inline vector load_quads(const char *from, int64_t step, int64_t pair_step) {
    (void)step;
    (void)pair_step;
    vector words;
    memcpy(&words, from, sizeof words);
    return words;
}

static inline vector extend_bytes(const char *from) {
    typedef int16_t halves __attribute__((vector_size(sizeof(vector))));
    int8_t bytes __attribute__((vector_size(2 * LANES)));
    memcpy(&bytes, from, sizeof bytes);
    return (vector) __builtin_convertvector(bytes, halves);
}

typedef int zero_point;

static inline zero_point zero_point_of(int z) { return z; }

static inline vector load_int4(const char *unit) { return load_quads(unit, 0, 0); }

static inline vector widen_int4(vector unit, int part, zero_point zero) {
    typedef uint16_t halves __attribute__((vector_size(sizeof(vector))));
    typedef int32_t words __attribute__((vector_size(sizeof(vector))));
    const halves all = (halves)unit;
    const int first = part % 2 * LANES;
    const words values = {all[first], all[first + 1], all[first + 2], all[first + 3]};
    return __builtin_convertvector((values >> part / 2 * 4 & 15) - zero, vector);
}

#define TWO_NUMBERS(byte)                                                                          \
    {                                                                                              \
        { AW_E2M1((byte) % 16), AW_E2M1((byte) / 16) }                                             \
    }

/* Of the low and the high nibbles of four bytes. */
static inline void look_up_fp4(const uint8_t *bytes, int64_t step, vector *low, vector *high) {
    typedef uint64_t two_pairs __attribute__((vector_size(sizeof(vector))));
    static const union {
        float numbers[2];
        uint64_t bits;
    } pairs[] = {AW_FOR_EACH_BYTE(TWO_NUMBERS)};
    const vector a = (vector)(two_pairs){pairs[bytes[0]].bits, pairs[bytes[step]].bits};
    const vector b = (vector)(two_pairs){pairs[bytes[2 * step]].bits, pairs[bytes[3 * step]].bits};
#ifdef __clang__
    *low = (vector){a[0], a[2], b[0], b[2]};
    *high = (vector){a[1], a[3], b[1], b[3]};
#else /* gcc would move each lane apart */
    typedef int32_t places __attribute__((vector_size(sizeof(vector))));
    *low = __builtin_shuffle(a, b, (places){0, 2, 4, 6});
    *high = __builtin_shuffle(a, b, (places){1, 3, 5, 7});
#endif
}

static inline void widen_fp4(const char *unit, vector numbers[8]) {
    for (int64_t i = 0; i < 4; i++) {
        vector *low = numbers + i / 2 * 4 + i % 2;
        look_up_fp4((const uint8_t *)unit + i % 2 * 8 + i / 2, 2, low, low + 2);
    }
}

static inline void split_fp4(vector words, vector numbers[8]) {
    __asm__("" : "+m"(words)); /* or gcc would store it anew for each byte */
    for (int64_t i = 0; i < 4; i++) {
        look_up_fp4((const uint8_t *)&words + i, 4, numbers + 2 * i, numbers + 2 * i + 1);
    }
}

static inline vector load_to_all(const float *from) { return *from - (vector){0}; }

static inline void interleave(vector a, vector b, vector out[2]) {
    out[0] = (vector){a[0], b[0], a[1], b[1]};
    out[1] = (vector){a[2], b[2], a[3], b[3]};
}

static inline void pair_up(vector a, vector b, vector out[2]) {
    out[0] = (vector){a[0], a[1], b[0], b[1]};
    out[1] = (vector){a[2], a[3], b[2], b[3]};
}

static inline quad sum_quads(vector v) { return v; }

#define LOOPS aw_plain_loops
#include "cpu/loops/template.h"
