#include "operand.h"

#include "stop.h"

#include "check/reference/weight_value.h"

#include "core/elements.h"
#include "core/layouts.h"
#include "core/sizes.h"

enum { GUARD_BYTES = 4096, POOL_ELEMENTS = 1 << 15 };

const char *layout_name(layout value) {
    static const char *const names[] = {"dense",      "padded",     "interleaved", "odd-stride",
                                        "misaligned", "transposed", "spread",      "broadcast",
                                        "staggered",  "far-0",      "far-1",       "far-2"};
    return names[value];
}

static void swap(int *a, int *b) {
    const int first = *a;
    *a = *b;
    *b = first;
}

static void set_strides(aw_tensor *view, layout arrangement, int far_dimension) {
    const int64_t per_16_bytes = 16 / aw_max(aw_dtype_bytes(view->dtype), 1);
    const int last = view->rank - 1;
    int order[AW_MAX_RANK] = {0, 1, 2}; /* in memory, outermost first */
    if (arrangement == LAYOUT_INTERLEAVED && view->rank == 3) {
        swap(&order[0], &order[1]);
    } else if (arrangement == LAYOUT_TRANSPOSED && view->rank > 1) {
        swap(&order[last - 1], &order[last]);
    } else if (far_dimension > 0) {
        swap(&order[0], &order[far_dimension]);
    }
    int64_t stride = arrangement == LAYOUT_SPREAD ? 2 : 1;
    for (int i = last; i >= 0; i--) {
        view->stride[order[i]] = stride;
        stride *= aw_max(view->shape[order[i]], 1);
        if (arrangement == LAYOUT_PADDED || arrangement == LAYOUT_STAGGERED) {
            stride = aw_round_up(stride, 2 * per_16_bytes) + per_16_bytes;
        }
        stride += arrangement == LAYOUT_ODD_STRIDE || (arrangement == LAYOUT_STAGGERED && i < last);
    }
    if (arrangement == LAYOUT_BROADCAST) {
        view->stride[0] = 0;
    }
}

static int64_t span_bytes(const aw_tensor *view) {
    int64_t last = 0;
    for (int i = 0; i < view->rank; i++) {
        if (view->shape[i] == 0) {
            return 0;
        }
        last += (view->shape[i] - 1) * view->stride[i];
    }
    return (last + 1) * aw_dtype_bytes(view->dtype);
}

operand operand_plan(aw_dtype dtype, int rank, const int64_t *shape, layout arrangement,
                     bool guarded) {
    const int64_t element_bytes = aw_dtype_bytes(dtype);
    const int far = arrangement >= LAYOUT_FAR_0 ? (int)arrangement - LAYOUT_FAR_0 : -1;
    if (element_bytes == 0 || rank < 1 || rank > AW_MAX_RANK || far >= rank ||
        (far >= 0 && shape[far] < 2)) {
        trial_stop("this tensor cannot be %s", layout_name(arrangement));
    }
    operand self = {.before = {.dtype = (int32_t)dtype, .rank = rank},
                    .far_dimension = far,
                    .guarded = guarded && far < 0};
    memcpy(self.before.shape, shape, (size_t)rank * sizeof *shape);
    set_strides(&self.before, aw_format_of(dtype)->packed ? LAYOUT_DENSE : arrangement, far);
    self.before.bytes =
        aw_format_of(dtype)->packed ? weight_bytes(&self.before) : span_bytes(&self.before);

    const int64_t guard = self.guarded ? GUARD_BYTES : 0;
    self.lead_bytes = guard + (arrangement == LAYOUT_MISALIGNED ? element_bytes : 0) +
                      (arrangement == LAYOUT_PADDED ? 16 : 0);
    self.image_bytes = self.lead_bytes + self.before.bytes + guard;
    self.after = self.before;
    self.view = self.before;
    if (far >= 0) {
        const int64_t elements = DEVICE_FAR_BYTES / element_bytes;
        self.view.stride[far] = aw_round_up(aw_ceil_div(elements, shape[far] - 1), 64);
        self.view.bytes = span_bytes(&self.view);
    }
    self.view.data = (void *)(uintptr_t)self.lead_bytes;
    return self;
}

void operand_allocate(operand *self, test_device *device, unsigned char filler) {
    self->image_before = allocate_or_stop(self->image_bytes);
    self->image_after = allocate_or_stop(self->image_bytes);
    memset(self->image_before, filler, (size_t)self->image_bytes);
    self->before.data = self->image_before + self->lead_bytes;
    self->after.data = self->image_after + self->lead_bytes;
    self->block = self->far_dimension < 0
                      ? device_take(device, self->image_bytes + self->hollow_bytes, !self->guarded)
                      : (device_block){device_far_memory(device), 0};
    self->view.data = self->block.memory + self->lead_bytes;
}

void operand_release(operand *self, test_device *device) {
    free(self->image_before);
    free(self->image_after);
    if (self->far_dimension < 0) {
        device_give(device, self->block, !self->guarded);
    }
}

/* A row runs along the last dimension. */
static int64_t row_count(const aw_tensor *view) {
    const int64_t rows =
        (view->rank > 1 ? view->shape[0] : 1) * (view->rank > 2 ? view->shape[1] : 1);
    return view->bytes > 0 ? rows : 0;
}

static int64_t row_start(const aw_tensor *view, int64_t row) {
    const int64_t offset = view->rank < 3 ? row * view->stride[0]
                                          : row / view->shape[1] * view->stride[0] +
                                                row % view->shape[1] * view->stride[1];
    return offset * aw_dtype_bytes(view->dtype);
}

/* Writes one row of a view from elements that lie `step` elements apart. */
static void write_row(const aw_tensor *view, int64_t row, const unsigned char *from, int64_t step) {
    const int64_t bytes = aw_dtype_bytes(view->dtype);
    const int64_t columns = view->shape[view->rank - 1];
    const int64_t stride = view->stride[view->rank - 1];
    unsigned char *to = (unsigned char *)view->data + row_start(view, row);
    if (stride == 1 && step == 1) {
        memcpy(to, from, (size_t)(columns * bytes));
        return;
    }
    for (int64_t i = 0; i < columns; i++) {
        memcpy(to + i * stride * bytes, from + i * step * bytes, (size_t)bytes);
    }
}

/* The rows of a large tensor are random windows on one pool of values, which is much quicker. */
void operand_fill_random(operand *self, random_state *random, float deviation) {
    const aw_tensor *view = &self->before;
    const int64_t bytes = aw_dtype_bytes(view->dtype);
    const int64_t rows = row_count(view);
    const int64_t columns = view->shape[view->rank - 1];
    const bool pooled = rows * columns > POOL_ELEMENTS + columns;
    const int64_t count = pooled ? POOL_ELEMENTS + columns : rows * columns;
    unsigned char *pool = allocate_or_stop(count * bytes);
    random_fill(random, pool, (aw_dtype)view->dtype, count, deviation);
    for (int64_t row = 0; row < rows; row++) {
        const int64_t first = pooled ? random_below(random, POOL_ELEMENTS) : row * columns;
        write_row(view, row, pool + first * bytes, 1);
    }
    free(pool);
}

void operand_fill_byte(operand *self, unsigned char value) {
    const int64_t row_bytes =
        self->before.shape[self->before.rank - 1] * aw_dtype_bytes(self->before.dtype);
    unsigned char *values = allocate_or_stop(row_bytes);
    memset(values, value, (size_t)row_bytes);
    for (int64_t row = 0; row < row_count(&self->before); row++) {
        write_row(&self->before, row, values, 1);
    }
    free(values);
}

/* The image goes to the device whole, in two halves around a hollow, or one slice for each index of
 * the far dimension. */
typedef struct slicing {
    int64_t count, bytes, device_pitch;
} slicing;

static slicing slices_of(const operand *self) {
    const int far = self->far_dimension;
    if (self->hollow_bytes > 0) {
        return (slicing){2, self->image_bytes / 2, self->image_bytes / 2 + self->hollow_bytes};
    }
    if (far < 0) {
        return (slicing){1, self->image_bytes, 0};
    }
    const int64_t bytes = aw_dtype_bytes(self->view.dtype);
    return (slicing){self->view.shape[far], self->before.stride[far] * bytes,
                     self->view.stride[far] * bytes};
}

void operand_upload(const operand *self, test_device *device) {
    const slicing slices = slices_of(self);
    for (int64_t i = 0; i < slices.count; i++) {
        OK_OR_STOP(aw_copy_to_device(device->context, self->block.memory + i * slices.device_pitch,
                                     self->image_before + i * slices.bytes, slices.bytes,
                                     device->stream));
    }
}

void operand_download(operand *self, test_device *device) {
    const slicing slices = slices_of(self);
    for (int64_t i = 0; i < slices.count; i++) {
        OK_OR_STOP(aw_copy_to_host(device->context, self->image_after + i * slices.bytes,
                                   self->block.memory + i * slices.device_pitch, slices.bytes,
                                   device->stream));
    }
}

static bool differs(const operand *self, const unsigned char *expected, int64_t *offset) {
    if (memcmp(expected, self->image_after, (size_t)self->image_bytes) == 0) {
        return false;
    }
    int64_t at = 0;
    while (expected[at] == self->image_after[at]) {
        at++;
    }
    *offset = at - self->lead_bytes;
    return true;
}

bool operand_is_damaged(const operand *self, bool is_output, int64_t *offset) {
    if (!is_output) {
        return differs(self, self->image_before, offset);
    }
    unsigned char *expected = allocate_or_stop(self->image_bytes);
    memcpy(expected, self->image_before, (size_t)self->image_bytes);
    aw_tensor elements = self->before;
    elements.data = expected + self->lead_bytes;
    for (int64_t row = 0; row < row_count(&elements); row++) {
        write_row(&elements, row, (unsigned char *)self->after.data + row_start(&elements, row),
                  elements.stride[elements.rank - 1]);
    }
    const bool damaged = differs(self, expected, offset);
    free(expected);
    return damaged;
}
