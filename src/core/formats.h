/* One table of the element types and weight formats, for validation, the CPU, the reference and
 * Python. A GPU kernel needs a loader as well, and names in its aw_caps the formats that it has one
 * for. */
#ifndef AW_CORE_FORMATS_H
#define AW_CORE_FORMATS_H

#include "core/layouts.h"

#include <stdbool.h>

typedef struct aw_format {
    const char *name;
    int stride_bytes; /* what a stride counts; 0 if the code is no type */
    double bytes;     /* that an element takes on average, with the scales that lie among them */
    /* The rest is for quantised weights. */
    aw_dtype numbers; /* the loader that reads them, named for the first format that it serves */
    int block_rows,
        block_columns;      /* that share a scale: a power of two; 0 columns is the whole row */
    const char *scale_rule; /* the same in words, for a tensor of scales */
    /* Packed weights hold their own scales and zero points, in the layout of layouts.h. The others
     * are used where they lie, beside a tensor of scales. */
    bool packed;
    bool ordered; /* packed, with the order of its columns where the others have scales */
    int row_multiple;
    /* Writes the exact values of stored columns `first` to `end` of a row, which lie in one run of
     * AW_DECODED_COLUMNS. The tensors are in host memory, as the caller describes them. */
    void (*decode)(const struct aw_format *format, const aw_tensor *weight, const aw_tensor *scales,
                   int64_t matrix, int64_t row, int64_t first, int64_t end, double *values);
} aw_format;

enum { AW_DECODED_COLUMNS = AW_UNIT_COLUMNS };

/* By aw_dtype. */
extern const aw_format aw_formats[];
extern const int aw_format_count;

static inline const aw_format *aw_format_of(int32_t dtype) {
    static const aw_format unknown = {.name = "unknown"};
    return dtype >= 0 && dtype < aw_format_count ? &aw_formats[dtype] : &unknown;
}

static inline const char *aw_dtype_name(int32_t dtype) { return aw_format_of(dtype)->name; }
static inline int64_t aw_dtype_bytes(int32_t dtype) { return aw_format_of(dtype)->stride_bytes; }
static inline double aw_bytes_per_weight(int32_t dtype) { return aw_format_of(dtype)->bytes; }
static inline bool aw_is_quantised(int32_t dtype) { return aw_format_of(dtype)->decode != NULL; }
static inline bool aw_is_fp8(int32_t dtype) { return aw_format_of(dtype)->numbers == AW_F8_E4M3; }

static inline bool aw_needs_scales(int32_t dtype) {
    return aw_format_of(dtype)->scale_rule != NULL;
}

/* Of a matrix. -1 if the format is not packed, or no matrix has this shape. */
int64_t aw_packed_bytes(aw_dtype dtype, int64_t rows, int64_t columns);

/* The shape of one matrix's tensor of scales. */
static inline int64_t aw_scale_rows(const aw_format *format, int64_t rows) {
    return format->ordered ? 1 : (rows + format->block_rows - 1) / format->block_rows;
}

static inline int64_t aw_scale_columns(const aw_format *format, int64_t columns) {
    if (format->ordered) {
        return columns;
    }
    return format->block_columns ? (columns + format->block_columns - 1) / format->block_columns
                                 : 1;
}

/* Of an element of a matrix, or of a stack of them. */
static inline int64_t aw_element_index(const aw_tensor *tensor, int64_t matrix, int64_t row,
                                       int64_t column) {
    const int64_t *stride = &tensor->stride[tensor->rank - 2];
    return (tensor->rank == 3 ? matrix * tensor->stride[0] : 0) + row * stride[0] +
           column * stride[1];
}

#endif
