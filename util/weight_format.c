#include "weight_format.h"

#include "message.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

/* Beside the names in the table of formats. */
static const char unquantised_name[] = "16bit", int4_name[] = "int4", int8_name[] = "int8";

format_text format_names(void) {
    const char *names[MOST_FORMATS + 1] = {unquantised_name};
    int count = 1;
    for (int format = 0; format < aw_format_count && count < MOST_FORMATS; format++) {
        if (format == AW_INT4_G32 || format == AW_INT8_CHANNEL) {
            names[count++] = format == AW_INT4_G32 ? int4_name : int8_name;
        }
        if (aw_is_quantised(format)) {
            names[count++] = aw_dtype_name(format);
        }
    }
    format_text all = {""};
    for (int i = 0; i < count; i++) {
        append_text(all.text, sizeof all.text, "%s%s",
                    i == 0          ? ""
                    : i + 1 < count ? ", "
                                    : " or ",
                    names[i]);
    }
    return all;
}

static bool is_name(const char *name, const char *text, size_t length) {
    return strlen(name) == length && strncmp(text, name, length) == 0;
}

static bool parse_name(const char *text, size_t length, aw_dtype *format) {
    *format = is_name(int4_name, text, length)   ? AW_INT4_G128
              : is_name(int8_name, text, length) ? AW_INT8_G128
                                                 : AW_DTYPE_NONE;
    for (int i = 0; i < aw_format_count; i++) {
        if (aw_is_quantised(i) && is_name(aw_dtype_name(i), text, length)) {
            *format = i;
        }
    }
    return *format || is_name(unquantised_name, text, length) ||
           FAIL("--format takes %s, not '%.*s'", format_names().text, (int)length, text);
}

bool parse_format(const char *text, aw_dtype *format) {
    return parse_name(text, strlen(text), format);
}

static void add_once(format_list *list, aw_dtype format) {
    for (int i = 0; i < list->count; i++) {
        if (list->formats[i] == format) {
            return;
        }
    }
    assert(list->count < MOST_FORMATS);
    list->formats[list->count++] = format;
}

/* The packed formats come last, and int4 from its largest groups to its smallest. */
static void add_all(format_list *list) {
    add_once(list, AW_DTYPE_NONE);
    for (int format = 0; format < aw_format_count; format++) {
        if (aw_is_quantised(format) && !aw_format_of(format)->packed) {
            add_once(list, format);
        }
    }
    for (int format = aw_format_count - 1; format >= 0; format--) {
        if (aw_format_of(format)->packed) {
            add_once(list, format);
        }
    }
}

bool parse_formats(const char *text, format_list *list) {
    if (strcmp(text, "all") == 0) {
        add_all(list);
        return true;
    }
    do {
        const size_t length = strcspn(text, ",");
        aw_dtype format = AW_DTYPE_NONE;
        if (!parse_name(text, length, &format)) {
            return false;
        }
        add_once(list, format);
        text += length;
    } while (*text++);
    return true;
}

bool check_format_suits(aw_dtype format, aw_dtype dtype) {
    return !format || dtype != AW_F32 ||
           FAIL("%s weights need tokens in bf16 or fp16, not --dtype fp32", aw_dtype_name(format));
}

bool check_format_rows(aw_dtype format, int64_t rows) {
    const int multiple = aw_format_of(format)->row_multiple;
    return multiple == 0 || rows % multiple == 0 ||
           FAIL("%s weights have a multiple of %d rows, not %" PRId64, aw_dtype_name(format),
                multiple, rows);
}

aw_tensor weight_tensor(aw_dtype dtype, int64_t count, int64_t rows, int64_t columns) {
    const int64_t bytes = aw_format_of(dtype)->packed ? aw_packed_bytes(dtype, rows, columns)
                                                      : rows * columns * aw_dtype_bytes(dtype);
    return count > 0 ? aw_matrices(NULL, count * bytes, dtype, count, rows, columns)
                     : aw_matrix(NULL, bytes, dtype, rows, columns);
}

aw_tensor scales_for(const aw_tensor *weights) {
    if (!aw_needs_scales(weights->dtype)) {
        return (aw_tensor){0};
    }
    const aw_format *format = aw_format_of(weights->dtype);
    const int64_t *last = &weights->shape[weights->rank - 1];
    return weight_tensor(format->ordered ? AW_I32 : AW_F32,
                         weights->rank == 3 ? weights->shape[0] : 0,
                         aw_scale_rows(format, last[-1]), aw_scale_columns(format, last[0]));
}
