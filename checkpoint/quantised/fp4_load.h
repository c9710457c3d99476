/* Reads one MXFP4 or NVFP4 matrix of a checkpoint, and packs it in host memory. */
#ifndef AW_CHECKPOINT_QUANTISED_FP4_LOAD_H
#define AW_CHECKPOINT_QUANTISED_FP4_LOAD_H

#include "checkpoint/safetensors.h"

typedef struct fp4_tensors {
    /* Their shapes and types have been checked. Only NVFP4 has the last. */
    const stored_tensor *numbers, *scales, *global_scale;
    int64_t rows, columns;
    int64_t index;    /* of the matrix, in a stack */
    bool divides;     /* the global scale does, as in compressed-tensors */
    bool interleaved; /* the even rows are to come first */
} fp4_tensors;

/* On failure prints why. */
bool load_fp4(const fp4_tensors *stored, aw_dtype format, void *to);

#endif
