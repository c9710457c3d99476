#include "random.h"

#include "core/elements.h"
#include "core/random.h"

/* SplitMix64 (Steele, Lea and Flood, 2014): neighbouring seeds give unrelated values. */
uint64_t random_bits(random_state *random) {
    random->counter += UINT64_C(0x9E3779B97F4A7C15);
    return aw_random_mix(random->counter);
}

int64_t random_below(random_state *random, int64_t limit) {
    return (int64_t)(random_bits(random) % (uint64_t)limit);
}

float random_centered(random_state *random, float deviation) {
    const float sqrt_3 = 1.7320508F; /* the half width of a uniform law of deviation 1 */
    const float unit = (float)(int32_t)(random_bits(random) >> 40) * 0x1p-23F - 1.0F;
    return unit * sqrt_3 * deviation;
}

void random_fill(random_state *random, void *memory, aw_dtype dtype, int64_t count,
                 float deviation) {
    for (int64_t i = 0; i < count; i++) {
        aw_store_float(memory, dtype, i, random_centered(random, deviation));
    }
}

void random_order(random_state *random, int32_t *order, int64_t count, int64_t step) {
    for (int64_t i = 0; i < count; i++) {
        const int64_t other = random_below(random, i + 1);
        order[i * step] = order[other * step];
        order[other * step] = (int32_t)i;
    }
}
