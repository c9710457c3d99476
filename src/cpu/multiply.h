/* The product from which every CPU kernel is built: one thread's block of sums. */
#ifndef AW_CPU_MULTIPLY_H
#define AW_CPU_MULTIPLY_H

#include "cpu/loops/loops.h"

/* One thread's own memory. */
typedef struct aw_scratch {
    _Alignas(64) float panel[AW_PANEL_WORDS];
    float inputs[AW_INPUT_WORDS];
    float sums[AW_MOST_ROWS][AW_SUMS_STRIDE];
} aw_scratch;

/* The weights of one step of a call: `count` passes over a matrix of this size. */
typedef struct aw_weight_set {
    int64_t count, features, terms;
    aw_matrices_view layout;
    double rows; /* of inputs, on average */
} aw_weight_set;

/* How many features of one pass a task takes, up to `most`. */
int64_t aw_task_features(aw_weight_set weights, int64_t most, int threads);

typedef struct aw_block {
    aw_cpu_matrix inputs;
    const int32_t *row_of; /* the inputs' rows; NULL for the first ones */
    aw_cpu_weights weights;
    aw_cpu_weights second; /* of the same format, if it has data */
    const char *next;      /* weights that the thread will want next, or NULL */
    int64_t rows, features, terms;
    /* Allows an order that is quicker for an input or two, with up to AW_DECODED_ROWS. It must not
     * follow from `rows`, which other tokens' routes change. */
    bool decodes;
} aw_block;

/* Where the sums of a block's second weights begin, and so the most features that it may have. */
enum { AW_SECOND_SUMS = AW_MOST_FEATURES / 2 };

/* scratch->sums[i][f] = inputs[i] . weights[f], for up to AW_MOST_ROWS inputs. The bits of a sum
 * depend on neither the other rows and features nor the strides. */
void aw_multiply(const aw_loops *loops, const aw_block *block, aw_scratch *scratch);

static inline void aw_add_scaled(float *restrict to, float factor, const float *restrict from,
                                 int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        to[i] += factor * from[i];
    }
}

/* Of bytes, the loops take a scale for each 32 or 128 columns, or for a whole row. */
#define AW_CPU_FORMATS                                                                             \
    (AW_FP8_FORMATS | AW_INT8_FORMATS | AW_INT4_FORMATS | AW_ORDERED_FORMATS | AW_FP4_FORMATS)

#endif
