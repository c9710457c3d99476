/* The safetensors format: an 8-byte length, a JSON header of that length, then the tensors' bytes.
 * A function that returns false has printed why. */
#ifndef AW_CHECKPOINT_SAFETENSORS_H
#define AW_CHECKPOINT_SAFETENSORS_H

#include "anywarp.h"
#include "json_file.h"

enum { MAX_STORED_RANK = 8 };

typedef struct tensor_shape {
    int rank;
    int64_t size[MAX_STORED_RANK];
} tensor_shape;

/* Valid while its file stays open and in place. */
typedef struct stored_tensor {
    const input_file *file;
    const char *name;
    const char *type; /* as the format names it, such as "BF16" */
    tensor_shape shape;
    int64_t elements;
    int64_t offset; /* in the file */
    int64_t bytes;
} stored_tensor;

/* All zeros is a closed file. */
typedef struct safetensors {
    input_file file;
    json_t *header;
    stored_tensor *tensors; /* sorted by name */
    int64_t tensor_count;
} safetensors;

/* Reads only the header, and checks that its tensors fill the rest of the file exactly. */
bool open_safetensors(const char *path, safetensors *file);
void close_safetensors(safetensors *file);

/* Whether the text occurs in the file's header. Prints nothing, and is false of a file that has no
 * header to read. */
bool header_mentions(const char *path, const char *text);

/* NULL if it is absent. */
const stored_tensor *find_stored_tensor(const safetensors *file, const char *name);

/* AW_F32, AW_F16 or AW_BF16, or else AW_DTYPE_NONE. */
aw_dtype stored_dtype(const stored_tensor *tensor);

/* Whether read_floats can read it: it has one of those types, or F64. */
bool holds_floats(const stored_tensor *tensor);

/* Reads count elements from element `first` on, rounding them to dtype. Fails on a finite value
 * that is too large for dtype. */
bool read_floats(const stored_tensor *tensor, int64_t first, int64_t count, aw_dtype dtype,
                 void *to);

/* Fails if one of these scales, which were read from the tensor, is NaN or infinite. */
bool check_finite_scales(const stored_tensor *tensor, const void *scales, aw_dtype dtype,
                         int64_t count);

/* Replaces path with a file of one tensor, atomically. */
bool write_safetensors(const char *path, const char *name, aw_dtype dtype,
                       const tensor_shape *shape, const void *data);

/* Such as "[3, 64]", in a struct so that a call can stand among printf's arguments. */
typedef struct shape_text {
    char text[MAX_STORED_RANK * 24];
} shape_text;

shape_text format_shape(const tensor_shape *shape);

#endif
