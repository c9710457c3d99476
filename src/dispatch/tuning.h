/* Measured rankings of kernels, and how a device, a build and a problem find theirs. */
#ifndef AW_DISPATCH_TUNING_H
#define AW_DISPATCH_TUNING_H

#include "core/kernel.h"
#include "dispatch/tuning_file.h"

/* Changes with the library's sources, its GPU code and its compiler. cmake/BuildId.cmake makes it.
 */
extern const char aw_build_id[];

typedef struct aw_tuning_key {
    char text[192];
} aw_tuning_key;

aw_tuning_key aw_device_key(const aw_device_props *props);

/* All that sets a problem's speed but its tokens, which are M in a dense product. Empty for an
 * operation that is not tuned. */
aw_tuning_key aw_problem_key(const aw_problem *problem, int64_t *tokens);

/* The file's entries for this device and build. None if it cannot be used; the log says why. */
aw_tuning_file aw_tuning_load(const char *option, const aw_device_props *props, bool log);

/* The entry with the fewest tokens that are no fewer than the problem's, and under twice as many;
 * or NULL. A kernel takes no longer on fewer tokens, whereas one more can cost it a whole tile. */
const aw_tuning_entry *aw_tuning_find(const aw_tuning_file *tuning, const aw_problem *problem);

/* The problem's entry with the most tokens, however many it has itself; or NULL. */
const aw_tuning_entry *aw_tuning_of_most_tokens(const aw_tuning_file *tuning,
                                                const aw_problem *problem);

/* The kernel's place in the entry, from 0; INT_MAX if it has none, or entry is NULL. */
int aw_tuning_rank(const aw_tuning_entry *entry, const aw_kernel *kernel);

#endif
