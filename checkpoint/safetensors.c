#include "safetensors.h"

#include "core/elements.h"
#include "core/sizes.h"
#include "util/message.h"
#include "util/output_file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "the format's bytes are used as they lie");

enum { LENGTH_BYTES = 8 };

static const struct {
    const char *name;
    int bytes;
    aw_dtype dtype;
} types[] = {
    {"BF16", 2, AW_BF16},
    {"F16", 2, AW_F16},
    {"F32", 4, AW_F32},
    {"F64", 8, AW_DTYPE_NONE},
    {"F8_E4M3", 1, AW_DTYPE_NONE},
    {"F8_E5M2", 1, AW_DTYPE_NONE},
    {"BOOL", 1, AW_DTYPE_NONE},
    {"I8", 1, AW_DTYPE_NONE},
    {"U8", 1, AW_DTYPE_NONE},
    {"I16", 2, AW_DTYPE_NONE},
    {"U16", 2, AW_DTYPE_NONE},
    {"I32", 4, AW_DTYPE_NONE},
    {"U32", 4, AW_DTYPE_NONE},
    {"I64", 8, AW_DTYPE_NONE},
    {"U64", 8, AW_DTYPE_NONE},
};

enum { TYPE_COUNT = sizeof types / sizeof *types };

/* -1 for a type that the format has gained since. Such a tensor may be present, but not read. */
static int type_index(const char *name) {
    for (int i = 0; i < TYPE_COUNT; i++) {
        if (strcmp(name, types[i].name) == 0) {
            return i;
        }
    }
    return -1;
}

shape_text format_shape(const tensor_shape *shape) {
    shape_text out = {"["};
    size_t length = 1;
    for (int i = 0; i < shape->rank; i++) {
        length += (size_t)snprintf(out.text + length, sizeof out.text - length, "%s%" PRId64,
                                   i ? ", " : "", shape->size[i]);
    }
    out.text[length] = ']';
    return out;
}

/* ---- The header ---- */

static bool read_header_length(const input_file *file, int64_t *length) {
    unsigned char start[LENGTH_BYTES + 1];
    if (file->bytes < (int64_t)sizeof start) {
        return FAIL("%s is truncated: it has only %" PRId64 " bytes", file->path, file->bytes);
    }
    if (!read_file_at(file, 0, sizeof start, start)) {
        return false;
    }
    uint64_t stated;
    memcpy(&stated, start, sizeof stated);
    if (stated > MAX_JSON_BYTES && start[LENGTH_BYTES] != '{') {
        return FAIL("%s is not a safetensors file", file->path);
    }
    if (stated > MAX_JSON_BYTES) {
        return FAIL("the header of %s has %" PRIu64 " bytes, over the limit of %d", file->path,
                    stated, MAX_JSON_BYTES);
    }
    *length = (int64_t)stated;
    if (*length > file->bytes - LENGTH_BYTES) {
        return FAIL("%s is truncated: it ends at byte %" PRId64 ", inside a header of %" PRId64,
                    file->path, file->bytes, *length);
    }
    return true;
}

static bool parse_shape(const json_t *sizes, stored_tensor *tensor) {
    if (!json_is_array(sizes) || json_array_size(sizes) > MAX_STORED_RANK) {
        return false;
    }
    tensor->shape.rank = (int)json_array_size(sizes);
    tensor->elements = 1;
    for (int i = 0; i < tensor->shape.rank; i++) {
        int64_t *size = &tensor->shape.size[i];
        if (!json_to_count(json_array_get(sizes, (size_t)i), size) ||
            __builtin_mul_overflow(tensor->elements, *size, &tensor->elements)) {
            return false;
        }
    }
    return true;
}

static bool parse_entry(const json_t *entry, int64_t data_offset, stored_tensor *tensor) {
    const char *path = tensor->file->path;
    const json_t *offsets = json_object_get(entry, "data_offsets");
    int64_t begin = 0;
    int64_t end = 0;
    tensor->type = json_string_value(json_object_get(entry, "dtype"));
    if (!tensor->type) {
        return FAIL("%s is inconsistent: %s has no dtype", path, tensor->name);
    }
    if (!parse_shape(json_object_get(entry, "shape"), tensor)) {
        return FAIL("%s is inconsistent: %s has no valid shape of up to %d sizes", path,
                    tensor->name, MAX_STORED_RANK);
    }
    if (json_array_size(offsets) != 2 || !json_to_count(json_array_get(offsets, 0), &begin) ||
        !json_to_count(json_array_get(offsets, 1), &end) || end < begin) {
        return FAIL("%s is inconsistent: %s has no valid data_offsets", path, tensor->name);
    }
    tensor->offset = data_offset + begin;
    tensor->bytes = end - begin;
    const int type = type_index(tensor->type);
    if (type >= 0 && (tensor->bytes % types[type].bytes != 0 ||
                      tensor->bytes / types[type].bytes != tensor->elements)) {
        return FAIL("%s is inconsistent: %s is %s %s, but its data_offsets span %" PRId64 " bytes",
                    path, tensor->name, tensor->type, format_shape(&tensor->shape).text,
                    tensor->bytes);
    }
    return true;
}

static int compare_places(const void *left, const void *right) {
    const stored_tensor *a = left;
    const stored_tensor *b = right;
    return a->offset != b->offset ? (a->offset > b->offset) - (a->offset < b->offset)
                                  : (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const stored_tensor *)left)->name, ((const stored_tensor *)right)->name);
}

/* The tensors are sorted by place. */
static bool check_coverage(const safetensors *file, int64_t data_offset) {
    const char *path = file->file.path;
    int64_t end = data_offset;
    for (int64_t i = 0; i < file->tensor_count; i++) {
        const stored_tensor *tensor = &file->tensors[i];
        if (tensor->offset != end) {
            return FAIL("%s is inconsistent: %s %s the data before it", path, tensor->name,
                        tensor->offset < end ? "overlaps" : "leaves a gap after");
        }
        end += tensor->bytes;
    }
    if (end != file->file.bytes) {
        return FAIL("%s is %s: it has %" PRId64 " bytes, and its header describes %" PRId64, path,
                    end > file->file.bytes ? "truncated" : "inconsistent", file->file.bytes, end);
    }
    return true;
}

static bool read_header(safetensors *file) {
    int64_t length = 0;
    if (!read_header_length(&file->file, &length)) {
        return false;
    }
    file->header = read_json_header(&file->file, LENGTH_BYTES, length);
    if (!file->header) {
        return false;
    }
    json_object_del(file->header, "__metadata__");
    file->tensors = calloc(json_object_size(file->header) + 1, sizeof *file->tensors);
    if (!file->tensors) {
        return FAIL("not enough memory to read the header of %s", file->file.path);
    }
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach(file->header, name, entry) {
        stored_tensor *tensor = &file->tensors[file->tensor_count++];
        *tensor = (stored_tensor){.file = &file->file, .name = name};
        if (!parse_entry(entry, LENGTH_BYTES + length, tensor)) {
            return false;
        }
    }
    qsort(file->tensors, (size_t)file->tensor_count, sizeof *file->tensors, compare_places);
    if (!check_coverage(file, LENGTH_BYTES + length)) {
        return false;
    }
    qsort(file->tensors, (size_t)file->tensor_count, sizeof *file->tensors, compare_names);
    return true;
}

bool open_safetensors(const char *path, safetensors *file) {
    *file = (safetensors){0};
    if (!open_file(path, &file->file) || !read_header(file)) {
        close_safetensors(file);
        return false;
    }
    return true;
}

void close_safetensors(safetensors *file) {
    close_file(&file->file);
    json_decref(file->header);
    free(file->tensors);
    *file = (safetensors){0};
}

bool header_mentions(const char *path, const char *text) {
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) {
        return false;
    }
    uint64_t length = 0;
    const bool has_header =
        pread(descriptor, &length, sizeof length, 0) == LENGTH_BYTES && length <= MAX_JSON_BYTES;
    char *header = has_header ? malloc(length + 1) : NULL;
    const ssize_t got = header ? pread(descriptor, header, length, LENGTH_BYTES) : 0;
    const bool found = got > 0 && memmem(header, (size_t)got, text, strlen(text));
    free(header);
    close(descriptor);
    return found;
}

const stored_tensor *find_stored_tensor(const safetensors *file, const char *name) {
    const stored_tensor key = {.name = name};
    return bsearch(&key, file->tensors, (size_t)file->tensor_count, sizeof key, compare_names);
}

/* ---- The data ---- */

aw_dtype stored_dtype(const stored_tensor *tensor) {
    const int type = type_index(tensor->type);
    return type < 0 ? AW_DTYPE_NONE : types[type].dtype;
}

bool holds_floats(const stored_tensor *tensor) {
    return stored_dtype(tensor) != AW_DTYPE_NONE || strcmp(tensor->type, "F64") == 0;
}

bool read_floats(const stored_tensor *tensor, int64_t first, int64_t count, aw_dtype dtype,
                 void *to) {
    enum { STEP = 8192 };
    const aw_dtype source = stored_dtype(tensor);
    const int64_t size = source == AW_DTYPE_NONE ? (int64_t)sizeof(double) : aw_dtype_bytes(source);
    const int64_t offset = tensor->offset + first * size;
    if (source == dtype) {
        return read_file_at(tensor->file, offset, count * size, to);
    }
    double buffer[STEP];
    for (int64_t done = 0; done < count; done += STEP) {
        const int64_t step = aw_min(STEP, count - done);
        if (!read_file_at(tensor->file, offset + done * size, step * size, buffer)) {
            return false;
        }
        for (int64_t i = 0; i < step; i++) {
            const double value =
                source == AW_DTYPE_NONE ? buffer[i] : aw_load_float(buffer, source, i);
            aw_store_float(to, dtype, done + i, (float)value);
            if (isinf(aw_load_float(to, dtype, done + i)) && !isinf(value)) {
                return FAIL("%s in %s holds %g, which is too large for %s", tensor->name,
                            tensor->file->path, value, aw_dtype_name(dtype));
            }
        }
    }
    return true;
}

bool check_finite_scales(const stored_tensor *tensor, const void *scales, aw_dtype dtype,
                         int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const float scale = aw_load_float(scales, dtype, i);
        if (!isfinite(scale)) {
            return FAIL("%s: %s holds %g, which cannot scale a matrix", tensor->file->path,
                        tensor->name, (double)scale);
        }
    }
    return true;
}

bool write_safetensors(const char *path, const char *name, aw_dtype dtype,
                       const tensor_shape *shape, const void *data) {
    const char *type = "";
    for (int i = 0; i < TYPE_COUNT; i++) {
        type = types[i].dtype == dtype ? types[i].name : type;
    }
    /* In parse_shape's order: the sizes before a 0 may be as large as it lets them. */
    int64_t elements = 1;
    for (int i = 0; i < shape->rank; i++) {
        elements *= shape->size[i];
    }
    const int64_t bytes = elements * aw_dtype_bytes(dtype);
    /* Spaces pad the header, so that a reader that maps the file finds the data aligned. */
    char header[1024];
    const int length =
        snprintf(header, sizeof header,
                 "{\"%.256s\":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[0,%" PRId64 "]}}%*s",
                 name, type, format_shape(shape).text, bytes, LENGTH_BYTES - 1, "");
    const int64_t padded = length - length % LENGTH_BYTES;
    const byte_span spans[] = {{&padded, LENGTH_BYTES}, {header, padded}, {data, bytes}};
    return replace_file(path, spans, sizeof spans / sizeof *spans);
}
