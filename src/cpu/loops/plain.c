/* The loops in plain C, on four floats in whatever registers the target has. */
#include "base/elements.h"

typedef float vector __attribute__((vector_size(16)));
typedef vector quad;

/* x86-64 without AVX has 16 registers, and needs one for each product. */
enum { LANES = 4, REGISTERS = 16, DOT_ROWS = 4, QUANTISED_ROWS = 4, PANEL_ROWS = 6 };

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

static inline vector widen_fp8(const char *unit, int part) {
    typedef int32_t words __attribute__((vector_size(16)));
    const uint8_t *from = (const uint8_t *)unit + (size_t)part * LANES;
    const words bytes = {from[0], from[1], from[2], from[3]};
    const words magnitude = bytes & 0x7F;
    const words normal = (magnitude << 20) + ((127 - 7 - 8) << 23);
    const words subnormal = (words)(__builtin_convertvector(magnitude, vector) * 0x1p-17F);
    const words is_subnormal = magnitude < 8;
    return (vector)((subnormal & is_subnormal) | (normal & ~is_subnormal) | (magnitude == 0x7F) |
                    ((bytes > 0x7F) & INT32_MIN));
}

typedef int zero_point;

static inline zero_point zero_point_of(int z) { return z; }

static inline vector widen_int4(const char *unit, int part, zero_point zero) {
    typedef int32_t words __attribute__((vector_size(16)));
    uint16_t values[LANES];
    memcpy(values, unit + (size_t)part % 2 * sizeof values, sizeof values);
    const words wide = {values[0], values[1], values[2], values[3]};
    return __builtin_convertvector((wide >> part / 2 * 4 & 15) - zero, vector);
}

static inline vector load_quads(const char *from, int64_t step) {
    (void)step;
    vector words;
    memcpy(&words, from, sizeof words);
    return words;
}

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
