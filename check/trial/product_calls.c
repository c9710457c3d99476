/* A trial's operands as the descriptors of the public functions. */
#include "check/cases/product_case.h"
#include "product_trial.h"

#include "core/sizes.h"

static aw_tensor stored(const trial *self, role which, trial_side side) {
    const operand *source = &self->operands[which];
    return side == ON_DEVICE ? source->view
           : which == ROLE_Y ? source->after
                             : trial_host_input(self, which);
}

static aw_tensor tensor_of(const trial *self, role which, trial_side side) {
    const aw_tensor memory = stored(self, which, side);
    const aw_tensor view = product_view(&self->spec, which, memory);
    if (memory.rank == 3) {
        return view;
    }
    return (aw_tensor){view.data,
                       view.bytes,
                       view.dtype,
                       2,
                       {view.shape[1], view.shape[2]},
                       {view.stride[1], view.stride[2]}};
}

aw_linear_desc product_linear_desc(const trial *self, trial_side side) {
    const product_spec *p = &self->spec.product;
    aw_linear_desc desc = {.struct_size = sizeof desc,
                           .x = tensor_of(self, ROLE_X, side),
                           .weight = tensor_of(self, ROLE_W, side),
                           .weight_scales = stored(self, ROLE_W_SCALES, side),
                           .bias = stored(self, ROLE_BIAS, side),
                           .y = tensor_of(self, ROLE_Y, side),
                           .activation = (int32_t)p->activation,
                           .allow_tf32 = p->allow_tf32,
                           .constant_weights = self->spec.constant_weights,
                           .alpha = p->alpha == 1 ? NULL : &p->alpha,
                           .beta = p->beta == 0 ? NULL : &p->beta,
                           .fp8_activations = trial_fp8_desc(self, side)};
    if (desc.y.rank > aw_max(desc.x.rank, desc.weight.rank)) { /* both inputs are shared */
        desc.x = product_view(&self->spec, ROLE_X, stored(self, ROLE_X, side));
        desc.x.shape[0] = p->batch;
    }
    return desc;
}

aw_grouped_desc product_grouped_desc(const trial *self, trial_side side) {
    return (aw_grouped_desc){.struct_size = sizeof(aw_grouped_desc),
                             .x = tensor_of(self, ROLE_X, side),
                             .weight = tensor_of(self, ROLE_W, side),
                             .weight_scales = stored(self, ROLE_W_SCALES, side),
                             .offsets = stored(self, ROLE_OFFSETS, side),
                             .y = tensor_of(self, ROLE_Y, side),
                             .constant_weights = self->spec.constant_weights,
                             .zero_rest = self->spec.product.zero_rest};
}

/* `index` is the matrix's place in product_matrices. */
static aw_array matrix_array(const trial *self, int index) {
    const role which = product_matrices[index];
    const aw_tensor *memory = &self->operands[which].view;
    aw_array array = {.data = memory->data,
                      .bytes = memory->bytes,
                      .dtype = memory->dtype,
                      .step = memory->stride[memory->rank - 2],
                      .batch_stride = memory->rank == 3 ? memory->stride[0] : 0};
    if (self->spec.product.forms[which] & FORM_POINTERS) {
        const aw_tensor *table = &self->operands[ROLE_POINTERS].view;
        array.data = (int64_t *)table->data + index * table->stride[0];
        array.bytes -=
            (self->spec.product.batch - 1) * array.batch_stride * aw_dtype_bytes(array.dtype);
        array.pointers = 1;
    }
    return array;
}

static bool is_transposed(const trial *self, role which) {
    return self->spec.product.forms[which] & FORM_TRANSPOSED;
}

static aw_gemm_desc gemm_desc(const trial *self) {
    const product_spec *p = &self->spec.product;
    const bool column_major = is_transposed(self, ROLE_Y);
    return (aw_gemm_desc){.struct_size = sizeof(aw_gemm_desc),
                          .order = column_major ? AW_COLUMN_MAJOR : AW_ROW_MAJOR,
                          .transpose_a = is_transposed(self, ROLE_X) != column_major,
                          .transpose_b = is_transposed(self, ROLE_W) == column_major,
                          .allow_tf32 = p->allow_tf32,
                          .m = self->spec.tokens,
                          .n = p->features,
                          .k = p->depth,
                          .a = matrix_array(self, 0),
                          .b = matrix_array(self, 1),
                          .c = matrix_array(self, 2),
                          .alpha = &p->alpha,
                          .beta = &p->beta};
}

static aw_array vector_array(const trial *self, role which) {
    const aw_tensor *memory = &self->operands[which].view;
    return (aw_array){.data = memory->data,
                      .bytes = memory->bytes,
                      .dtype = memory->dtype,
                      .step = product_view(&self->spec, which, *memory).stride[2]};
}

static aw_gemv_desc gemv_desc(const trial *self) {
    const product_spec *p = &self->spec.product;
    const bool transpose = is_transposed(self, ROLE_W) != p->column_major;
    return (aw_gemv_desc){.struct_size = sizeof(aw_gemv_desc),
                          .order = p->column_major ? AW_COLUMN_MAJOR : AW_ROW_MAJOR,
                          .transpose = transpose,
                          .m = transpose ? p->depth : p->features,
                          .n = transpose ? p->features : p->depth,
                          .a = matrix_array(self, 1),
                          .x = vector_array(self, ROLE_X),
                          .y = vector_array(self, ROLE_Y),
                          .alpha = &p->alpha,
                          .beta = &p->beta};
}

/* Asks for the workspace's size if there is a place for it, and otherwise makes the call. */
static aw_status ask_or_call(const trial *self, int64_t *size, aw_stream stream) {
    aw_context context = trial_context(self);
    const product_spec *p = &self->spec.product;
    void *workspace = self->workspace;
    const int64_t bytes = self->workspace_bytes;
    if (self->spec.op == AW_OP_GROUPED) {
        const aw_grouped_desc desc = product_grouped_desc(self, ON_DEVICE);
        return size ? aw_grouped_workspace_size(&context, &desc, size)
                    : aw_grouped(&context, &desc, workspace, bytes, stream);
    }
    aw_norm_desc norm;
    if (p->call == CALL_NORM && !size) {
        return aw_rms_norm(&context, trial_norm_desc(self, ON_DEVICE, &norm), stream);
    }
    if (p->call == CALL_LINEAR || p->call == CALL_NORM) {
        aw_linear_desc desc = product_linear_desc(self, ON_DEVICE);
        desc.norm = trial_norm_desc(self, ON_DEVICE, &norm);
        return size ? aw_linear_workspace_size(&context, &desc, size)
                    : aw_linear(&context, &desc, workspace, bytes, stream);
    }
    if (p->call == CALL_GEMV) {
        const aw_gemv_desc desc = gemv_desc(self);
        return size ? aw_gemv_workspace_size(&context, &desc, size)
                    : aw_gemv(&context, &desc, workspace, bytes, stream);
    }
    const aw_gemm_desc desc = gemm_desc(self);
    if (p->batch == 1) {
        return size ? aw_gemm_workspace_size(&context, &desc, size)
                    : aw_gemm(&context, &desc, workspace, bytes, stream);
    }
    return size ? aw_gemm_batched_workspace_size(&context, &desc, p->batch, size)
                : aw_gemm_batched(&context, &desc, p->batch, workspace, bytes, stream);
}

aw_status product_workspace_size(const trial *self, int64_t *bytes) {
    return ask_or_call(self, bytes, NULL);
}

aw_status product_launch(const trial *self, aw_stream stream) {
    return ask_or_call(self, NULL, stream);
}
