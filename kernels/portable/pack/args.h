/* The entry points and arguments of pack.cu. */
#ifndef AW_PORTABLE_PACK_ARGS_H
#define AW_PORTABLE_PACK_ARGS_H

#include "common/args.h"

#define AW_ENTRIES_pack(X) AW_PER_TYPE(X, pack, pack)

/* Copies matrices into contiguous rows that are padded to 16 bytes, or with `exact` into any. */
typedef struct aw_pack_args {
    aw_batch from, to;
    int32_t rows, columns;
    int32_t exact;
} aw_pack_args;

#endif
