#include "fp4_load.h"

#include "util/message.h"
#include "util/weight_format.h"

#include "core/layouts.h"
#include "core/sizes.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* The caller frees to->data, whatever the result. */
static bool read_matrix(const stored_tensor *tensor, int64_t index, aw_tensor *to) {
    to->data = malloc((size_t)to->bytes + 1);
    return to->data
               ? read_file_at(tensor->file, tensor->offset + index * to->bytes, to->bytes, to->data)
               : FAIL("not enough memory to read %s", tensor->name);
}

static bool read_global_scale(const fp4_tensors *stored, float *factor) {
    const stored_tensor *tensor = stored->global_scale;
    float value = 1;
    if (tensor && !read_floats(tensor, 0, 1, AW_F32, &value)) {
        return false;
    }
    *factor = stored->divides ? 1 / value : value;
    return !tensor || (isfinite(value) && isfinite(*factor)) ||
           FAIL("%s: %s holds %g, which cannot scale a matrix", tensor->file->path, tensor->name,
                (double)value);
}

static aw_tensor every_nth_row(aw_tensor bytes, int64_t first, int64_t step) {
    bytes.data = (char *)bytes.data + first * bytes.stride[0];
    bytes.bytes -= first * bytes.stride[0];
    bytes.shape[0] /= step;
    bytes.stride[0] *= step;
    return bytes;
}

static bool refuse_scales(const fp4_tensors *stored, int64_t first_row) {
    char place[64] = "";
    if (stored->scales->shape.rank == 3) {
        append_text(place, sizeof place, " for expert %" PRId64, stored->index);
    }
    if (stored->interleaved) {
        append_text(place, sizeof place, ", in its %s rows", first_row ? "odd" : "even");
    }
    return FAIL("%s: cannot read %s%s: %s", stored->scales->file->path, stored->scales->name, place,
                aw_last_error());
}

bool load_fp4(const fp4_tensors *stored, aw_dtype format, void *to) {
    const int64_t blocks = aw_ceil_div(stored->columns, AW_BLOCK_COLUMNS(format));
    aw_tensor numbers = weight_tensor(AW_U8, 0, stored->rows, stored->columns / 2);
    aw_tensor scales = weight_tensor(AW_U8, 0, stored->rows, blocks);
    float factor = 1;
    bool ok = read_global_scale(stored, &factor) &&
              read_matrix(stored->numbers, stored->index, &numbers) &&
              read_matrix(stored->scales, stored->index, &scales);
    const int64_t runs = stored->interleaved ? 2 : 1;
    const int64_t rows = stored->rows / runs;
    for (int64_t run = 0; ok && run < runs; run++) {
        aw_fp4_desc desc = {.struct_size = sizeof desc,
                            .numbers = every_nth_row(numbers, run, runs),
                            .scales = every_nth_row(scales, run, runs),
                            .packed = weight_tensor(format, 0, rows, stored->columns)};
        desc.packed.data = (char *)to + run * desc.packed.bytes;
        if (format == AW_NVFP4) {
            desc.global_scales = aw_vector(&factor, sizeof factor, AW_F32, rows / AW_ROW_TILE);
            desc.global_scales.stride[0] = 0;
        }
        ok = aw_fp4_pack(&desc) == AW_OK || refuse_scales(stored, run);
    }
    free(numbers.data);
    free(scales.data);
    return ok;
}
