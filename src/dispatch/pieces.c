#include "dispatch/pieces.h"

#include "core/sizes.h"

enum {
    MOST_SIZE = (1 << 30) - 1,
    MOST_PIECES = 1 << 22, /* more than the limits make of 2^60 elements */
};
static const int64_t most_elements = (INT64_C(1) << 40) - 1;

typedef enum direction { BATCH, ROWS, COLUMNS, DIRECTIONS } direction;

static aw_pieces grid_of(const aw_product *p, aw_extent size) {
    return (aw_pieces){size, aw_ceil_div(p->batch, size.batch) * aw_ceil_div(p->m, size.m) *
                                 aw_ceil_div(p->n, size.n)};
}

/* Rounded so that pieces hold whole tiles and keep the alignment of the first. */
static int64_t half_of(int64_t size) {
    return aw_round_up(aw_ceil_div(size, 2), size > 1024 ? 256 : size > 16 ? 16 : 1);
}

static bool halve(const aw_problem *problem, direction along, aw_extent *size) {
    const aw_product *p = &problem->product;
    int64_t *length = along == BATCH ? &size->batch : along == ROWS ? &size->m : &size->n;
    const bool pinned =
        along != BATCH && (p->y.pointers || (along == ROWS ? p->x.pointers : p->w.pointers));
    const bool cuts_row_tile = along == COLUMNS && AW_IS_PACKED(p->w.dtype) && *length <= 16;
    if (problem->op == AW_OP_GROUPED || pinned || cuts_row_tile || *length == 1) {
        return false;
    }
    *length = half_of(*length);
    return true;
}

/* The first direction to halve, or DIRECTIONS if the size is within the limits. */
static direction beyond_limits(aw_op op, aw_extent size) {
    if (size.m > MOST_SIZE || size.n > MOST_SIZE || size.m * size.n > most_elements) {
        return size.m > size.n ? ROWS : COLUMNS;
    }
    int64_t elements;
    const int64_t outputs = op == AW_OP_GROUPED ? 1 : size.batch; /* groups share one */
    const bool overflow = __builtin_mul_overflow(outputs, size.m * size.n, &elements);
    return overflow || size.batch > MOST_SIZE || elements > most_elements ? BATCH : DIRECTIONS;
}

bool aw_cut_to_limits(const aw_problem *problem, aw_pieces *pieces) {
    const aw_product *p = &problem->product;
    *pieces = (aw_pieces){{p->batch, p->m, p->n}, 1};
    for (direction along; (along = beyond_limits(problem->op, pieces->size)) != DIRECTIONS;) {
        if (!halve(problem, along, &pieces->size)) {
            return false;
        }
        *pieces = grid_of(p, pieces->size);
    }
    return true;
}

const aw_problem *aw_piece_at(const aw_problem *problem, const aw_pieces *pieces, int64_t index,
                              aw_problem *storage) {
    if (pieces->count == 1) {
        return problem;
    }
    const aw_product *p = &problem->product;
    const aw_extent full = pieces->size;
    const int64_t across = aw_ceil_div(p->n, full.n);
    const int64_t down = aw_ceil_div(p->m, full.m);
    const aw_extent first = {index / across / down * full.batch, index / across % down * full.m,
                             index % across * full.n};
    const aw_extent size = {aw_min(full.batch, p->batch - first.batch),
                            aw_min(full.m, p->m - first.m), aw_min(full.n, p->n - first.n)};
    *storage = *problem;
    storage->product = aw_part_of_product(p, first, size);
    return storage;
}

/* The most that one of the first `count` pieces needs; INT64_MAX if one is refused. */
static int64_t most_workspace(const aw_kernel *kernel, const aw_device_props *props,
                              const aw_problem *problem, const aw_pieces *pieces, int64_t count) {
    int64_t most = 0;
    for (int64_t i = 0; i < count; i++) {
        aw_problem storage;
        const aw_problem *piece = aw_piece_at(problem, pieces, i, &storage);
        if (aw_refusal_of(kernel, props, piece)) {
            return INT64_MAX;
        }
        most = aw_max(most, kernel->workspace_bytes(props, piece));
    }
    return most;
}

bool aw_cut_to_workspace(const aw_kernel *kernel, const aw_device_props *props,
                         const aw_problem *problem, int64_t limit, aw_pieces *pieces,
                         int64_t *workspace_bytes) {
    const aw_product *p = &problem->product;
    *pieces = (aw_pieces){{p->batch, p->m, p->n}, 1};
    *workspace_bytes = kernel->workspace_bytes(props, problem);
    while (*workspace_bytes > limit) {
        /* Halve whichever way saves the most. */
        const aw_extent before = pieces->size;
        int64_t least = INT64_MAX;
        for (direction along = BATCH; along < DIRECTIONS; along++) {
            aw_extent size = before;
            if (!halve(problem, along, &size)) {
                continue;
            }
            const aw_pieces next = grid_of(p, size);
            const int64_t bytes = most_workspace(kernel, props, problem, &next, 1);
            if (bytes < least && next.count <= MOST_PIECES) {
                least = bytes;
                *pieces = next;
            }
        }
        if (least == INT64_MAX) {
            return false;
        }
        /* A later piece may need more: it can be less aligned, or small enough to split its sum. */
        *workspace_bytes =
            least > limit ? least : most_workspace(kernel, props, problem, pieces, pieces->count);
        if (*workspace_bytes == INT64_MAX) {
            return false;
        }
    }
    return true;
}
