#include "order.h"

#include "core/sizes.h"
#include "util/message.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A counting sort. `counts` has a zero for each group. */
static bool sort_columns(column_groups stored, const int32_t *groups, int32_t *counts,
                         int32_t *order) {
    const stored_tensor *tensor = stored.g_idx;
    const int64_t size = stored.size == WHOLE_SIDE ? stored.columns : stored.size;
    for (int32_t column = 0; column < stored.columns; column++) {
        const int32_t group = groups[column];
        const int64_t room = group < 0 ? 0 : aw_min(size, stored.columns - group * size);
        if (room <= 0 || counts[group] == room) {
            return FAIL("%s: %s puts column %" PRId32 " in group %" PRId32 ", which %s",
                        tensor->file->path, tensor->name, column, group,
                        room <= 0 ? "does not exist" : "is full");
        }
        order[group * size + counts[group]++] = column;
    }
    return true;
}

bool load_order(column_groups stored, int32_t *order) {
    const stored_tensor *tensor = stored.g_idx;
    if (!tensor) {
        for (int32_t column = 0; column < stored.columns; column++) {
            order[column] = column;
        }
        return true;
    }
    int32_t *groups = calloc(2 * (size_t)stored.columns + 1, sizeof *groups);
    const bool ok = (groups || FAIL("not enough memory to read %s", tensor->name)) &&
                    read_file_at(tensor->file, tensor->offset, tensor->bytes, groups) &&
                    sort_columns(stored, groups, groups + stored.columns, order);
    free(groups);
    return ok;
}

bool compare_orders(column_groups one, column_groups other, bool *same) {
    const size_t columns = (size_t)one.columns;
    int32_t *orders = calloc(2 * columns + 1, sizeof *orders);
    const bool ok = (orders || FAIL("not enough memory to compare activation orders")) &&
                    load_order(one, orders) && load_order(other, orders + columns);
    *same = ok && memcmp(orders, orders + columns, columns * sizeof *orders) == 0;
    free(orders);
    return ok;
}
