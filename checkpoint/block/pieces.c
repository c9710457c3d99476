#include "pieces.h"

#include "core/sizes.h"
#include "elements.h"

#include <stdlib.h>
#include <string.h>

static int compare_places(const void *left, const void *right) {
    const block_piece *a = left;
    const block_piece *b = right;
    if (a->tensor->file != b->tensor->file) {
        return strcmp(a->tensor->file->path, b->tensor->file->path);
    }
    const int64_t gap = a->tensor == b->tensor ? a->slot.index - b->slot.index
                                               : a->tensor->offset - b->tensor->offset;
    return (gap > 0) - (gap < 0);
}

void sort_by_place_in_files(block_tensors *tensors) {
    qsort(tensors->pieces, (size_t)tensors->count, sizeof *tensors->pieces, compare_places);
}

static int64_t slot_bytes(const block_piece *piece, const aw_tensor *part) {
    return part->bytes / piece->slot.count;
}

bool next_step(const block_piece *piece, const aw_tensor *part, piece_step *step) {
    const int64_t bytes = slot_bytes(piece, part);
    const int64_t start = piece->slot.index * bytes;
    const bool at_once = piece->words.qweight || piece->fp4.numbers || piece->int8.format;
    const int64_t most = at_once                          ? bytes
                         : piece->transposed && bytes > 0 ? bytes / part->shape[0]
                                                          : STEP_BYTES;
    step->offset = aw_max(start, step->offset + step->bytes);
    step->bytes = aw_min(most, start + bytes - step->offset);
    return step->bytes > 0;
}

static bool repeat_scale(const block_piece *piece, int64_t count, float *to) {
    const bool ok = read_floats(piece->tensor, piece->first, 1, AW_F32, to);
    for (int64_t i = 1; ok && i < count; i++) {
        to[i] = to[0];
    }
    return ok;
}

static bool read_unchecked(const block_piece *piece, const aw_tensor *part, piece_step step,
                           void *to) {
    if (piece->words.qweight) {
        return part->dtype == AW_I32 ? load_order(groups_of(&piece->words), to)
                                     : load_words(&piece->words, part->dtype, to);
    }
    if (piece->fp4.numbers) {
        return load_fp4(&piece->fp4, part->dtype, to);
    }
    if (piece->int8.format) {
        return load_int8_scales(piece->tensor, piece->first, &piece->int8, to);
    }
    const int64_t done = step.offset - piece->slot.index * slot_bytes(piece, part);
    const int64_t size = aw_max(1, aw_dtype_bytes(part->dtype)); /* 0 for an absent part */
    if (piece->repeated) {
        return repeat_scale(piece, step.bytes / size, to);
    }
    return piece->transposed
               ? read_transposed(piece->tensor, done / step.bytes, piece->interleaved, part, to)
               : read_elements(piece->tensor, piece->first + done / size, step.bytes / size,
                               part->dtype, to);
}

bool read_step(const block_piece *piece, const aw_tensor *part, piece_step step, void *to) {
    const bool scales = piece->slot.part >= WEIGHT_PARTS && piece->slot.part < MATRIX_PARTS &&
                        part->dtype == AW_F32;
    return read_unchecked(piece, part, step, to) &&
           (!scales ||
            check_finite_scales(piece->tensor, to, AW_F32, step.bytes / (int64_t)sizeof(float)));
}
