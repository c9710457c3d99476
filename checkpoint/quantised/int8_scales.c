#include "int8_scales.h"

#include "util/message.h"

#include <stdlib.h>

static int64_t index_of(const int8_scales *stored, int64_t row, int64_t column) {
    const int64_t group = stored->group == WHOLE_SIDE ? 0 : column / stored->group;
    return row * stored->row_stride + group * stored->group_stride;
}

bool load_int8_scales(const stored_tensor *tensor, int64_t first, const int8_scales *stored,
                      float *to) {
    const aw_format *format = aw_format_of(stored->format);
    const int64_t groups = aw_scale_columns(format, stored->columns);
    const int64_t count = index_of(stored, stored->rows - 1, stored->columns - 1) + 1;
    float *scales = malloc((size_t)count * sizeof *scales);
    const bool ok = (scales || FAIL("not enough memory to read %s", tensor->name)) &&
                    read_floats(tensor, first, count, AW_F32, scales);
    for (int64_t row = 0; ok && row < stored->rows; row++) {
        for (int64_t group = 0; group < groups; group++) {
            *to++ = scales[index_of(stored, row, group * format->block_columns)];
        }
    }
    free(scales);
    return ok;
}
