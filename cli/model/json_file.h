/* JSON from files, within fixed limits. A function that fails has printed why. */
#ifndef CLI_MODEL_JSON_FILE_H
#define CLI_MODEL_JSON_FILE_H

#include "files.h"

#include <jansson.h>

enum {
    MAX_JSON_BYTES = 100000000, /* the safetensors format's own limit for a header */
    MAX_JSON_DEPTH = 64
};

/* The object that a text file holds, or NULL. A byte order mark, UTF-16, and the NaN and Infinity
 * that Python writes are accepted. As in Python, the last of a repeated key counts. */
json_t *read_json_file(const char *path);

/* The object in these bytes of a binary file, or NULL. A repeated key is refused. */
json_t *read_json_header(const input_file *file, int64_t offset, int64_t bytes);

/* Whether the value is a whole number from 0 to 2^53, however it was spelled. Prints nothing. */
bool json_to_count(const json_t *value, int64_t *count);

#endif
