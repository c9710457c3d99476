/* Reads a stored tensor's elements as a part of the block holds them. A function that returns false
 * has printed why. */
#ifndef AW_CHECKPOINT_BLOCK_ELEMENTS_H
#define AW_CHECKPOINT_BLOCK_ELEMENTS_H

#include "checkpoint/safetensors.h"

/* As read_floats, and FP8 and int8 too. */
bool read_elements(const stored_tensor *tensor, int64_t first, int64_t count, aw_dtype dtype,
                   void *to);

/* One matrix [N, K] of the part, from a stack of [K, N]. A part of two dimensions has K = 1. Of
 * interleaved rows, the even ones come first. */
bool read_transposed(const stored_tensor *stack, int64_t index, bool interleaved,
                     const aw_tensor *part, void *to);

#endif
