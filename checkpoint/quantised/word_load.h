/* Reads one int4 or int8 matrix whose numbers lie in 32-bit words, into host memory. */
#ifndef AW_CHECKPOINT_QUANTISED_WORD_LOAD_H
#define AW_CHECKPOINT_QUANTISED_WORD_LOAD_H

#include "order.h"

typedef struct word_tensors {
    /* Their shapes and types have been checked. All but the first two may be NULL. */
    const stored_tensor *qweight, *scales, *qzeros, *g_idx, *bias, *shape;
    int64_t rows, columns, bits;
    int64_t group; /* its columns, or WHOLE_SIDE */
    bool symmetric;
    bool maybe_symmetric;  /* it is, or a symmetric scheme fits too and its zero points must tell */
    aw_int4_layout layout; /* this and the rest as in quantisation */
    zero_wrap wrap;
    bool compressed;
    bool reordered; /* its g_idx shows activation order */
} word_tensors;

static inline column_groups groups_of(const word_tensors *stored) {
    return (column_groups){stored->g_idx, stored->columns, stored->group};
}

/* Packs int4, whose format's groups divide the stored ones. Of int8 it gives the numbers alone. On
 * failure prints why. */
bool load_words(const word_tensors *stored, aw_dtype format, void *to);

#endif
