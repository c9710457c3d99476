/* Reads the scales of one int8 matrix, repeating each for the format's smaller groups. */
#ifndef AW_CHECKPOINT_QUANTISED_INT8_SCALES_H
#define AW_CHECKPOINT_QUANTISED_INT8_SCALES_H

#include "checkpoint/safetensors.h"
#include "schemes.h"

typedef struct int8_scales {
    aw_dtype format;
    int64_t rows, columns;            /* of the weights */
    int64_t group;                    /* the stored one's columns, or WHOLE_SIDE */
    int64_t row_stride, group_stride; /* among the stored scales */
} int8_scales;

/* From the tensor's element `first` on. On failure prints why. */
bool load_int8_scales(const stored_tensor *tensor, int64_t first, const int8_scales *stored,
                      float *to);

#endif
