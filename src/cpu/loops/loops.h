/* The inner loops of the CPU's products. They are written once, in template.h, and compiled for
 * each instruction set by a file that defines its few primitives.
 *
 * The loops multiply 32-bit words. A word is a float, or with the bf16 instructions two terms.
 *
 * Within a set, the order of a sum follows from the weights' format and the number of terms alone.
 * lanes.h gives it for unquantised weights, and panels.h for the rest. Only numbers.h has another.
 */
#ifndef AW_CPU_LOOPS_LOOPS_H
#define AW_CPU_LOOPS_LOOPS_H

#include "cpu/matrix.h"

enum {
    AW_PIECE_WORDS = 1024, /* of unquantised weights */
    AW_RUN_TERMS = 128,    /* of quantised ones */
    AW_SHORT_TERMS = 128,  /* up to which a sum is short */
    AW_LINE_BYTES = 64,
    AW_STAGED_TERMS = 32, /* a line of 16-bit weights, which fp32 inputs may meet too */
    AW_MOST_ROWS = 384,
    AW_MOST_FEATURES = 1024,
    AW_FEATURE_STEP = 32,  /* sums up to the next multiple of this may be overwritten */
    AW_STREAMED_ROWS = 64, /* the most inputs of `dots` and `columns` */
    AW_DECODED_ROWS = 128, /* and of `numbers` */
    AW_STREAMED_WORDS = 4 * AW_PIECE_WORDS,
    /* Rows a power of two apart would compete for one set of the cache. */
    AW_ROW_PADDING = 16,
    AW_STREAMED_STRIDE = AW_STREAMED_WORDS + AW_ROW_PADDING,
    AW_SUMS_STRIDE = AW_MOST_FEATURES + AW_ROW_PADDING,
    AW_INPUT_WORDS = AW_MOST_ROWS * AW_PIECE_WORDS,
    AW_PANEL_WORDS = 96 * 1024
};

_Static_assert(AW_STREAMED_ROWS *AW_STREAMED_STRIDE <= AW_INPUT_WORDS, "streamed inputs fit");

static inline int64_t aw_line_terms(aw_dtype dtype) {
    return AW_LINE_BYTES / aw_cpu_element_bytes(dtype);
}

/* sums[i][f] += inputs[i] . weights[f], over a slice of the terms. It begins a piece or a run, and
 * if unquantised is whole lines, or a short sum. */
typedef struct aw_slice {
    aw_cpu_matrix weights; /* [features, terms] */
    aw_scales scales;      /* of its rows, in which it begins at first_term */
    const char *next;      /* weights of the same layout that will be wanted next, or NULL */
    const float *inputs;   /* as the loop staged them */
    float *sums;
    float *panel; /* scratch */
    int64_t rows, features, first_term, terms;
} aw_slice;

typedef struct aw_loop {
    /* Writes the first terms of a matrix's first row as input `index` of `rows`. */
    void (*stage)(aw_cpu_matrix row, int64_t terms, int64_t index, int64_t rows, float *inputs);
    void (*multiply)(const aw_slice *slice);
    int64_t most_words; /* of a slice */
} aw_loop;

typedef struct aw_loops {
    int word_terms;
    int most_for_dots; /* inputs */
    /* Where this is set, it takes over for any weights but bf16. */
    const struct aw_loops *general;

    aw_loop dots;                       /* few inputs; the weights have dense rows */
    aw_loop columns, short_columns;     /* few inputs; they have dense columns */
    aw_loop chains, short_chains;       /* many inputs, or any other layout */
    aw_loop panels;                     /* quantised weights */
    aw_loop byte_numbers, int4_numbers; /* optional: some of those, for few inputs */

    /* Writes the first terms of a matrix's first row as words, and zeros to fill AW_STAGED_TERMS.
     */
    void (*stage)(aw_cpu_matrix row, int64_t terms, float *words);
    /* gate = gate sigmoid(slope gate) up, and likewise up to the next whole vector. */
    void (*swiglu)(float *gate, const float *up, float slope, int64_t count);
    void (*store)(const float *values, int64_t count, aw_cpu_matrix row);

    /* Multiplies and adds in registers alone, as fast as the set can. Returns the operations. */
    int64_t (*spin)(int64_t rounds);
} aw_loops;

/* All zeros where the compiler or the target lacks the instructions. */
extern const aw_loops aw_plain_loops, aw_avx2_loops, aw_avx512_loops, aw_avx512_bf16_loops;

#endif
