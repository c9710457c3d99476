#include "settings.h"

#include "message.h"

#include <inttypes.h>
#include <stdlib.h>

const json_t *find_setting(const settings *from, const char *key) {
    const json_t *entry = json_object_get(from->keys, key);
    return json_is_null(entry) ? NULL : entry;
}

bool bad_value(const settings *from, const char *key, const char *expected) {
    char *value =
        json_dumps(json_object_get(from->keys, key), JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    print_diagnostic("%s: %s is %.80s, but must be %s", from->path, key, value ? value : "absent",
                     expected);
    free(value);
    return false;
}

bool read_count(const settings *from, const char *key, int64_t lowest, int64_t highest,
                int64_t *value) {
    const json_t *entry = json_object_get(from->keys, key);
    if (entry && (!json_to_count(entry, value) || *value < lowest || *value > highest)) {
        char expected[80];
        snprintf(expected, sizeof expected, "a whole number from %" PRId64 " to %" PRId64, lowest,
                 highest);
        return bad_value(from, key, expected);
    }
    return true;
}

bool read_flag(const settings *from, const char *key, bool *value) {
    const json_t *entry = json_object_get(from->keys, key);
    if (entry && !json_is_boolean(entry)) {
        return bad_value(from, key, "true or false");
    }
    *value = entry ? json_is_true(entry) : *value;
    return true;
}
