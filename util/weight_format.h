/* Weight matrices of any format, as the commands name and lay them out. A format is a
 * quantised aw_dtype, or AW_DTYPE_NONE for weights in the type of the tokens. */
#ifndef AW_UTIL_WEIGHT_FORMAT_H
#define AW_UTIL_WEIGHT_FORMAT_H

#include "core/formats.h"

enum { MOST_FORMATS = 16 };

typedef struct format_list {
    aw_dtype formats[MOST_FORMATS];
    int count;
} format_list;

typedef struct format_text {
    char text[256];
} format_text;

/* All the names that --format takes, as a list in words. */
format_text format_names(void);

/* The value of --format: one name, or several with commas between them, or all. False, after
 * printing why, on wrong usage. */
bool parse_format(const char *text, aw_dtype *format);
bool parse_formats(const char *text, format_list *list);

/* Whether tokens of this type can meet the format. If not, prints why. */
bool check_format_suits(aw_dtype format, aw_dtype dtype);

/* Whether the format can hold a matrix of this many rows. If not, prints why. */
bool check_format_rows(aw_dtype format, int64_t rows);

static inline aw_dtype weight_dtype(aw_dtype format, aw_dtype dtype) {
    return format ? format : dtype;
}

/* A dense stack of weights without data, or a matrix if count is 0. */
aw_tensor weight_tensor(aw_dtype dtype, int64_t count, int64_t rows, int64_t columns);

/* Likewise the fp32 scales, or the order, of weights that need such a tensor, or else all zeros. */
aw_tensor scales_for(const aw_tensor *weights);

#endif
