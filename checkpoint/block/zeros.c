/* Finds the matrices that a stopped download has left as zeros. */
#include "tensors.h"

#include "core/sizes.h"
#include "util/message.h"

#include <stdlib.h>
#include <string.h>

/* Of one of count equal parts of the tensor. */
static bool test_for_zeros(const stored_tensor *tensor, int64_t index, int64_t count, bool *zero) {
    enum { STEP = 4096 };
    static const char zeros[STEP];
    char chunk[STEP];
    const int64_t bytes = tensor->bytes / count;
    *zero = bytes > 0;
    for (int64_t done = 0; *zero && done < bytes; done += STEP) {
        const int64_t step = aw_min(STEP, bytes - done);
        if (!read_file_at(tensor->file, tensor->offset + index * bytes + done, step, chunk)) {
            return false;
        }
        *zero = memcmp(chunk, zeros, (size_t)step) == 0;
    }
    return true;
}

/* Marks in has_zeros the routed experts that have such a matrix, set after set. */
static bool inspect(const stored_tensor *tensor, const block_piece *piece,
                    const block_layout *layout, bool *has_zeros, zero_matrices *found) {
    const block_slot slot = piece->slot;
    const set_layout *set = &layout->sets[piece->set];
    const int64_t experts = set->experts;
    has_zeros += experts_before(layout, piece->set);
    const int rank = tensor->shape.rank; /* 4 for a stack of FP4's blocks */
    const bool stacked = (rank == 3 || (rank == 4 && tensor == piece->fp4.numbers)) &&
                         tensor->shape.size[0] == experts;
    if (stacked && (slot.index > 0 || slot.part == PART_UP_SCALES)) {
        return true; /* a later piece of a tensor that has been seen whole */
    }
    const bool halves = (slot.part == PART_GATE_UP || slot.part == PART_GATE_UP_SCALES) &&
                        tensor->shape.size[1] % 2 == 0;
    const int64_t count = stacked ? experts * (halves ? 2 : 1) : 1;
    for (int64_t i = 0; i < count; i++) {
        bool zero = false;
        if (!test_for_zeros(tensor, i, count, &zero)) {
            return false;
        }
        if (is_routed(set, slot.part)) {
            has_zeros[stacked ? i * experts / count : slot.index * experts / slot.count] |= zero;
        } else {
            *(slot.part == PART_ROUTER ? &found->router : &found->shared) |= zero;
        }
        found->first = zero && !found->first ? tensor : found->first;
    }
    return true;
}

bool find_zero_matrices(const block_tensors *tensors, const block_layout *layout,
                        zero_matrices *found) {
    *found = (zero_matrices){0};
    bool *has_zeros = calloc((size_t)layout->shape.experts, sizeof *has_zeros);
    bool ok = has_zeros || FAIL("not enough memory to inspect the weights");
    for (int64_t i = 0; ok && i < tensors->count; i++) {
        const block_piece *piece = &tensors->pieces[i];
        if (piece->slot.part >= MATRIX_PARTS) {
            continue; /* a bias may well be zeros */
        }
        const stored_tensor *const all[] = {piece->tensor, piece->words.scales, piece->fp4.scales,
                                            piece->fp4.global_scale};
        for (size_t j = 0; ok && j < sizeof all / sizeof all[0]; j++) {
            ok = !all[j] || inspect(all[j], piece, layout, has_zeros, found);
        }
    }
    for (int64_t i = 0; ok && i < layout->shape.experts; i++) {
        found->experts += has_zeros[i];
    }
    free(has_zeros);
    return ok;
}
