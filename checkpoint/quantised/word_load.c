#include "word_load.h"

#include "util/message.h"
#include "util/weight_format.h"

#include "core/elements.h"
#include "core/sizes.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The caller frees to->data, whatever the result. */
static bool read_whole(const stored_tensor *tensor, aw_tensor *to) {
    const aw_dtype dtype = stored_dtype(tensor)               ? stored_dtype(tensor)
                           : strcmp(tensor->type, "I64") == 0 ? AW_I64
                                                              : AW_I32;
    const int64_t *size = tensor->shape.size;
    *to = tensor->shape.rank == 2 ? weight_tensor(dtype, 0, size[0], size[1])
                                  : aw_vector(NULL, tensor->bytes, dtype, size[0]);
    to->data = malloc((size_t)tensor->bytes + 1);
    return to->data ? read_file_at(tensor->file, tensor->offset, tensor->bytes, to->data)
                    : FAIL("not enough memory to read %s", tensor->name);
}

static bool read_optional(const stored_tensor *tensor, aw_tensor *to) {
    return !tensor || read_whole(tensor, to);
}

/* Writers store the symmetric zero point as it is or less one, whichever format they declare. */
static bool are_symmetric(const word_tensors *stored, const aw_tensor *qzeros) {
    const uint32_t middle = stored->bits == 4 ? 0x88888888U : 0x80808080U;
    const uint32_t *words = qzeros->data;
    for (int64_t i = 0; stored->qzeros && i < stored->qzeros->elements; i++) {
        if (words[i] != words[0] || (words[0] != middle && words[0] != ~middle)) {
            return false;
        }
    }
    return true;
}

/* AutoGPTQ saves a bias of zeros for a layer that has none. */
static bool check_no_bias(const stored_tensor *tensor, const aw_tensor *bias) {
    for (int64_t i = 0; tensor && i < tensor->elements; i++) {
        if (aw_load_float(bias->data, bias->dtype, i) != 0) {
            return FAIL("%s: the tensor %s is not supported, unless it is all zeros",
                        tensor->file->path, tensor->name);
        }
    }
    return true;
}

static const uint32_t ones = 0x11111111U;

/* Adds 1 to each number modulo 16. Without their top bits, none can carry into the next. */
static uint32_t add_one_to_each(uint32_t word) {
    return ((word & 7 * ones) + ones) ^ (word & 8 * ones);
}

/* Of an unknown writer, only words that every writer means alike are read. */
static bool settle_classic_zeros(const stored_tensor *tensor, zero_wrap wrap, aw_int4_desc *desc) {
    uint32_t *words = desc->qzeros.data;
    for (int64_t i = 0; tensor && i < tensor->elements; i++) {
        if (wrap != WRAP_UNKNOWN) {
            words[i] = wrap == WRAP_WORD ? words[i] + ones : add_one_to_each(words[i]);
        } else if (words[i] + ones != add_one_to_each(words[i])) {
            return FAIL("%s: %s is ambiguous: 0x%08" PRIX32 " holds a zero point of 0, which "
                        "GPTQ's writers store in different ways, and the quantization_config names "
                        "none by meta.quantizer or COMPATIBLE_WITH_AUTOGPTQ",
                        tensor->file->path, tensor->name, words[i]);
        }
    }
    desc->layout = wrap == WRAP_UNKNOWN ? AW_GPTQ : AW_GPTQ_V2;
    return true;
}

static int64_t group_of(const word_tensors *stored, int64_t column) {
    return stored->group == WHOLE_SIDE ? 0 : column / stored->group;
}

/* Gives the packer a g_idx for the format's groups, and room for the order that it writes. */
static bool regroup(const word_tensors *stored, aw_int4_desc *desc) {
    const aw_format *format = aw_format_of(desc->packed.dtype);
    if (!format->ordered) {
        return true;
    }
    desc->order = scales_for(&desc->packed);
    desc->g_idx = aw_vector(NULL, desc->order.bytes, AW_I32, stored->columns);
    int32_t *order = desc->order.data = malloc((size_t)desc->order.bytes);
    int32_t *groups = desc->g_idx.data = malloc((size_t)desc->g_idx.bytes);
    const bool ok = order && groups ? load_order(groups_of(stored), order)
                                    : FAIL("not enough memory to read %s", stored->qweight->name);
    for (int32_t place = 0; ok && place < stored->columns; place++) {
        groups[order[place]] = place / format->block_columns;
    }
    return ok;
}

static bool check_sides(const word_tensors *stored, const aw_tensor *shape) {
    if (!stored->shape) {
        return true;
    }
    const int64_t rows = aw_load_integer(shape->data, shape->dtype, 0);
    const int64_t columns = aw_load_integer(shape->data, shape->dtype, 1);
    return (rows == stored->rows && columns == stored->columns) ||
           FAIL("%s: %s holds [%" PRId64 ", %" PRId64 "], but config.json calls for [%" PRId64
                ", %" PRId64 "]",
                stored->shape->file->path, stored->shape->name, rows, columns, stored->rows,
                stored->columns);
}

static void transpose(aw_tensor *view) {
    const aw_tensor old = *view;
    for (int i = 0; i < 2; i++) {
        view->shape[i] = old.shape[1 - i];
        view->stride[i] = old.stride[1 - i];
    }
}

/* Replaces scales or zero points by a copy with a row for each of the format's smaller groups. */
static bool repeat_groups(const word_tensors *stored, aw_dtype format, aw_tensor *rows) {
    const aw_format *plain = aw_format_of(aw_format_of(format)->numbers);
    const int64_t group = plain->block_columns;
    if (!rows->data || stored->group == group) {
        return true;
    }
    aw_tensor copy =
        weight_tensor(rows->dtype, 0, aw_scale_columns(plain, stored->columns), rows->shape[1]);
    copy.data = malloc((size_t)copy.bytes + 1);
    if (!copy.data) {
        return FAIL("not enough memory to read %s", stored->scales->name);
    }
    const int64_t size = aw_dtype_bytes(copy.dtype);
    for (int64_t row = 0; row < copy.shape[0]; row++) {
        for (int64_t i = 0; i < copy.shape[1]; i++) {
            const int64_t from = aw_element_index(rows, 0, group_of(stored, row * group), i);
            memcpy((char *)copy.data + (row * copy.shape[1] + i) * size,
                   (char *)rows->data + from * size, (size_t)size);
        }
    }
    free(rows->data);
    *rows = copy;
    return true;
}

static bool settle_zeros(const word_tensors *stored, aw_int4_desc *desc) {
    if (stored->maybe_symmetric && are_symmetric(stored, &desc->qzeros)) {
        free(desc->qzeros.data);
        desc->qzeros = (aw_tensor){0};
        return true;
    }
    if (stored->symmetric) {
        return FAIL("%s: %s holds zero points other than %d, but the quantization_config is sym",
                    stored->qzeros->file->path, stored->qzeros->name, 1 << (stored->bits - 1));
    }
    return stored->layout != AW_GPTQ || settle_classic_zeros(stored->qzeros, stored->wrap, desc);
}

/* Flipping a number's top bit takes away its zero point, 128. */
static void unpack_int8(const aw_tensor *qweight, const aw_tensor *to) {
    enum { STRIP = 16, WORD_NUMBERS = 4 }; /* so many of GPTQ's words fill a cache line */
    const int64_t rows = to->shape[0];
    const int64_t columns = to->shape[1];
    const uint32_t *words = qweight->data;
    uint8_t *numbers = to->data;
    for (int64_t first = 0; first < rows; first += STRIP) {
        for (int64_t column = 0; column < columns; column += WORD_NUMBERS) {
            for (int64_t row = first; row < aw_min(rows, first + STRIP); row++) {
                const uint32_t word =
                    words[aw_element_index(qweight, 0, column / WORD_NUMBERS, row)] ^ 0x80808080U;
                for (int64_t i = 0; i < WORD_NUMBERS && column + i < columns; i++) {
                    numbers[row * columns + column + i] = (uint8_t)(word >> 8 * i);
                }
            }
        }
    }
}

static bool pack(const word_tensors *stored, aw_int4_desc *desc) {
    if (stored->compressed) {
        transpose(&desc->qweight);
        transpose(&desc->scales);
        transpose(&desc->qzeros);
    }
    if (!settle_zeros(stored, desc)) {
        return false;
    }
    if (stored->bits == 8) {
        unpack_int8(&desc->qweight, &desc->packed);
        return true;
    }
    return regroup(stored, desc) && repeat_groups(stored, desc->packed.dtype, &desc->scales) &&
           repeat_groups(stored, desc->packed.dtype, &desc->qzeros) &&
           (aw_int4_pack(desc) == AW_OK ||
            FAIL("%s: cannot read %s: %s", stored->qweight->file->path, stored->qweight->name,
                 aw_last_error()));
}

bool load_words(const word_tensors *stored, aw_dtype format, void *to) {
    aw_int4_desc desc = {.struct_size = sizeof desc,
                         .layout = stored->layout,
                         .packed = weight_tensor(format, 0, stored->rows, stored->columns)};
    desc.packed.data = to;
    aw_tensor bias = {0};
    aw_tensor shape = {0};
    const bool ok = read_optional(stored->bias, &bias) && check_no_bias(stored->bias, &bias) &&
                    read_optional(stored->shape, &shape) && check_sides(stored, &shape) &&
                    read_whole(stored->qweight, &desc.qweight) &&
                    read_whole(stored->scales, &desc.scales) &&
                    check_finite_scales(stored->scales, desc.scales.data, desc.scales.dtype,
                                        stored->scales->elements) &&
                    read_optional(stored->qzeros, &desc.qzeros) && pack(stored, &desc);
    free(desc.qweight.data);
    free(desc.scales.data);
    free(desc.qzeros.data);
    free(desc.g_idx.data);
    free(desc.order.data);
    free(bias.data);
    free(shape.data);
    return ok;
}
