#include "dispatch/tuning.h"

#include "core/elements.h"
#include "core/sizes.h"
#include "core/status.h"
#include "core/weights.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

aw_tuning_key aw_device_key(const aw_device_props *props) {
    aw_tuning_key key;
    snprintf(key.text, sizeof key.text, "%s/%s/%d", props->kind == AW_DEVICE_GPU ? "gpu" : "cpu",
             props->name, props->processors);
    for (char *c = key.text; *c; c++) {
        if (*c <= ' ' || *c > '~' || *c == '#') {
            *c = '_';
        }
    }
    return key;
}

/* Stored by rows, by columns, at other strides, or behind pointers. */
static char layout_of(const aw_matrices_view *view) {
    if (view->pointers) {
        return 'p';
    }
    if (view->column_stride == 1) {
        return 'r';
    }
    return view->row_stride == 1 ? 'c' : 's';
}

static bool is_aligned(const aw_matrices_view *view) {
    const int64_t line = view->column_stride == 1 ? view->row_stride : view->column_stride;
    const uint64_t steps =
        (uint64_t)(line | view->batch_stride) * (uint64_t)aw_dtype_bytes(view->dtype);
    return AW_IS_PACKED(view->dtype) || ((uintptr_t)view->data | steps) % 16 == 0;
}

aw_tuning_key aw_problem_key(const aw_problem *problem, int64_t *tokens) {
    aw_tuning_key key = {""};
    const aw_product *p = &problem->product;
    const char *dtype = aw_dtype_name(problem->dtype);
    *tokens = problem->op == AW_OP_DENSE ? p->m : problem->tokens;
    if (problem->op == AW_OP_DENSE) {
        const bool aligned = is_aligned(&p->x) && is_aligned(&p->w) && is_aligned(&p->y);
        snprintf(key.text, sizeof key.text,
                 "dense/%s/%s/%c%c%c/%s/B%" PRId64 "/N%" PRId64 "/K%" PRId64,
                 p->allow_tf32 && problem->dtype == AW_F32 ? "tf32" : dtype,
                 aw_dtype_name(p->y.dtype), layout_of(&p->x), layout_of(&p->w), layout_of(&p->y),
                 aligned ? "aligned" : "unaligned", p->batch, p->n, p->k);
    } else if (problem->op & (AW_OP_EXPERTS | AW_OP_MOE)) {
        snprintf(key.text, sizeof key.text,
                 "%s/%s/H%" PRId64 "/I%" PRId64 "/S%" PRId64 "/E%" PRId64 "/G%" PRId64 "/k%" PRId64
                 "%s",
                 problem->op == AW_OP_MOE ? "moe" : "experts", dtype, problem->hidden,
                 problem->width, problem->shared_width, problem->experts, problem->global_experts,
                 problem->top_k, problem->routed.gating.ungated ? "/ungated" : "");
    }
    const size_t length = strlen(key.text);
    if (length > 0 && aw_format_label(problem)) {
        snprintf(key.text + length, sizeof key.text - length, "/%s%s", aw_format_label(problem),
                 aw_allows_fp8(problem) ? "/a8" : "");
    }
    return key;
}

aw_tuning_file aw_tuning_load(const char *option, const aw_device_props *props, bool log) {
    aw_tuning_file file = {0};
    char path[PATH_MAX];
    if (aw_tuning_path(option, path) != AW_OK) {
        if (log) {
            aw_log("no tuning file: %s", aw_last_error());
        }
        return file;
    }
    if (aw_tuning_read(path, &file) != AW_OK) {
        if (log) {
            aw_log("ignoring the tuning file %s: %s", path, aw_last_error());
        }
        return file;
    }
    const aw_tuning_key device = aw_device_key(props);
    const int64_t all = file.count;
    int64_t of_device = 0;
    file.count = 0;
    for (int64_t i = 0; i < all; i++) {
        const bool here = strcmp(file.entries[i].device, device.text) == 0;
        of_device += here;
        if (here && strcmp(file.entries[i].build, aw_build_id) == 0) {
            file.entries[file.count++] = file.entries[i];
        }
    }
    if (log && !file.text) {
        aw_log("no tuning file: %s does not exist", path);
    } else if (log) {
        aw_log("the tuning file %s has %" PRId64 " entries for %s and build %s, %" PRId64
               " for other builds and %" PRId64 " for other devices",
               path, file.count, device.text, aw_build_id, of_device - file.count, all - of_device);
    }
    return file;
}

/* The index of the first entry that is not before this problem and count of tokens. */
static int64_t lower_bound(const aw_tuning_file *tuning, aw_tuning_key *key, int64_t tokens) {
    aw_tuning_entry wanted = tuning->entries[0];
    wanted.problem = key->text;
    wanted.tokens = tokens;
    int64_t first = 0;
    for (int64_t end = tuning->count; first < end;) {
        const int64_t middle = (first + end) / 2;
        if (aw_tuning_compare(&tuning->entries[middle], &wanted) < 0) {
            first = middle + 1;
        } else {
            end = middle;
        }
    }
    return first;
}

static const aw_tuning_entry *entry_if_of(const aw_tuning_file *tuning, int64_t index,
                                          const aw_tuning_key *key) {
    const bool found = index >= 0 && index < tuning->count &&
                       strcmp(tuning->entries[index].problem, key->text) == 0;
    return found ? &tuning->entries[index] : NULL;
}

const aw_tuning_entry *aw_tuning_find(const aw_tuning_file *tuning, const aw_problem *problem) {
    if (!tuning || tuning->count == 0) {
        return NULL;
    }
    int64_t tokens;
    aw_tuning_key key = aw_problem_key(problem, &tokens);
    const aw_tuning_entry *next = entry_if_of(tuning, lower_bound(tuning, &key, tokens), &key);
    return next && next->tokens / 2 < tokens ? next : NULL;
}

const aw_tuning_entry *aw_tuning_of_most_tokens(const aw_tuning_file *tuning,
                                                const aw_problem *problem) {
    if (!tuning || tuning->count == 0) {
        return NULL;
    }
    int64_t tokens;
    aw_tuning_key key = aw_problem_key(problem, &tokens);
    return entry_if_of(tuning, lower_bound(tuning, &key, INT64_MAX) - 1, &key);
}

int aw_tuning_rank(const aw_tuning_entry *entry, const aw_kernel *kernel) {
    const char *name = entry ? entry->kernels : "";
    for (int rank = 0; *name; rank++) {
        const size_t length = strcspn(name, ",");
        if (strncmp(name, kernel->name, length) == 0 && !kernel->name[length]) {
            return rank;
        }
        name += length + (name[length] == ',');
    }
    return INT_MAX;
}
