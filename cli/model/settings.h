/* An object of a model's JSON files. A function that returns false has printed why. */
#ifndef CLI_MODEL_SETTINGS_H
#define CLI_MODEL_SETTINGS_H

#include "json_file.h"

typedef struct settings {
    const char *path;
    const json_t *keys;
} settings;

/* NULL if the key is absent or null. */
const json_t *find_setting(const settings *from, const char *key);

/* Prints the key, its value and what it must be. Always false. */
bool bad_value(const settings *from, const char *key, const char *expected);

/* These leave *value as it is if the key is absent. */
bool read_count(const settings *from, const char *key, int64_t lowest, int64_t highest,
                int64_t *value);
bool read_flag(const settings *from, const char *key, bool *value);

#endif
