/* The inner loops of the CPU's products. They are written once, in template.h, and compiled for
 * each instruction set by a file that defines its few primitives.
 *
 * The loops multiply 32-bit words. A word is a float, or with the bf16 instructions two terms. */
#ifndef AW_CPU_LOOPS_LOOPS_H
#define AW_CPU_LOOPS_LOOPS_H

#include "cpu/matrix.h"

enum {
    AW_STREAMED_ROWS = 32, /* the most inputs of `dots` and `columns` */
    AW_STREAMED_WORDS = 4096,
    AW_BLOCKED_ROWS = 384, /* and of `panels` */
    AW_BLOCKED_WORDS = 256,
    AW_MOST_FEATURES = 1024,
    AW_FEATURE_STEP = 32, /* sums up to the next multiple of this may be overwritten */
    AW_PANEL_WORDS = 4096,
    AW_STAGED_TERMS = 32, /* a line of 16-bit weights, which fp32 inputs may meet too */
    /* Rows a power of two apart would compete for one set of the cache. */
    AW_ROW_PADDING = 16,
    AW_STREAMED_STRIDE = AW_STREAMED_WORDS + AW_ROW_PADDING,
    AW_BLOCKED_STRIDE = AW_BLOCKED_WORDS + AW_ROW_PADDING,
    AW_SUMS_STRIDE = AW_MOST_FEATURES + AW_ROW_PADDING,
    AW_ZERO_POINTS = 32 /* the power of two that covers them */
};

/* For constant tables: the number that a code of FP4 stands for, and lists of entries. */
#define AW_E2M1(code)                                                                              \
    (((code) < 8 ? 0.25F : -0.25F) *                                                               \
     ((code) % 8 < 2 ? (code) % 2 * 2 : (2 + (code) % 2) << (code) % 8 / 2))
#define AW_FOUR(entry, i) entry(i), entry((i) + 1), entry((i) + 2), entry((i) + 3)
#define AW_SIXTEEN(entry, i)                                                                       \
    AW_FOUR(entry, i), AW_FOUR(entry, (i) + 4), AW_FOUR(entry, (i) + 8), AW_FOUR(entry, (i) + 12)
#define AW_SIXTY_FOUR(entry, i)                                                                    \
    AW_SIXTEEN(entry, i), AW_SIXTEEN(entry, (i) + 16), AW_SIXTEEN(entry, (i) + 32),                \
        AW_SIXTEEN(entry, (i) + 48)
#define AW_FOR_EACH_BYTE(entry)                                                                    \
    AW_SIXTY_FOUR(entry, 0), AW_SIXTY_FOUR(entry, 64), AW_SIXTY_FOUR(entry, 128),                  \
        AW_SIXTY_FOUR(entry, 192)

/* sums[i][f] += inputs[i] . weights[f], over a slice of the terms. In each loop, the order of a sum
 * depends on the number of terms and nothing else. */
typedef struct aw_slice {
    aw_cpu_matrix weights; /* [features, terms] */
    aw_scales scales;      /* of its rows, in which it begins at first_term */
    const char *next;      /* weights of the same layout that will be wanted next, or NULL */
    const float *inputs; /* staged rows, at the loop's stride; if quantised, zeros fill a record */
    float *sums;
    float *panel; /* scratch */
    int64_t rows, features, first_term, terms;
} aw_slice;

typedef struct aw_loops {
    int word_terms;
    /* Where this is set, it takes over for any factors but bf16 with dense rows of weights. */
    const struct aw_loops *general;

    /* Writes the first terms of a matrix's first row as words, and zeros to fill AW_STAGED_TERMS.
     */
    void (*stage)(aw_cpu_matrix row, int64_t terms, float *words);
    /* Likewise, in the order in which `dots` takes weights of the row's own type, or FP4. */
    void (*stage_for_dots)(aw_cpu_matrix row, int64_t terms, float *words);
    void (*stage_for_fp4_dots)(aw_cpu_matrix row, int64_t terms, float *words);
    void (*dots)(const aw_slice *slice);    /* few inputs; the weights have dense rows */
    void (*columns)(const aw_slice *slice); /* few inputs; they have dense columns */
    void (*panels)(const aw_slice *slice);  /* many inputs, or any other weights */

    /* gate = gate sigmoid(slope gate) up, and likewise up to the next whole vector. */
    void (*swiglu)(float *gate, const float *up, float slope, int64_t count);
    void (*store)(const float *values, int64_t count, aw_cpu_matrix row);

    /* Multiplies and adds in registers alone, as fast as the set can. Returns the operations. */
    int64_t (*spin)(int64_t rounds);
} aw_loops;

/* All zeros where the compiler or the target lacks the instructions. */
extern const aw_loops aw_plain_loops, aw_avx2_loops, aw_avx512_loops, aw_avx512_bf16_loops;

#endif
