#include "common/views.h"

#include "core/sizes.h"

static bool is_aligned(int64_t stride, aw_dtype dtype) {
    return stride % 16 * aw_dtype_bytes(dtype) % 16 == 0;
}

bool aw_has_vector_rows(aw_matrices_view view, int64_t rows) {
    const bool starts = view.pointers || ((uintptr_t)view.data % 16 == 0 &&
                                          is_aligned(view.batch_stride, view.dtype));
    /* In activation order, each weight has to find its input. */
    return starts && view.column_stride == 1 && !aw_is_ordered(&view.scales) &&
           (rows == 1 || is_aligned(view.row_stride, view.dtype));
}

aw_batch aw_batch_of(aw_matrices_view view, int64_t rows) {
    return (aw_batch){.first = {.data = view.data,
                                .row_stride = view.row_stride,
                                .column_stride = view.column_stride,
                                .dtype = view.dtype,
                                .vectors = aw_has_vector_rows(view, rows)},
                      .stride = view.batch_stride,
                      .pointers = view.pointers};
}

aw_view aw_view_of(const aw_tensor *tensor) {
    /* Any count of rows but 1 has their stride tested. */
    return tensor->dtype == AW_DTYPE_NONE ? (aw_view){0}
                                          : aw_batch_of(aw_matrices_of(tensor), 0).first;
}

aw_view aw_first_of(const aw_weight *weight) { return aw_batch_of(weight->view, 0).first; }

aw_weight_stack aw_stack_of(const aw_weight *weight) {
    return (aw_weight_stack){aw_batch_of(weight->view, 0), weight->view.scales};
}

aw_matrices_view aw_transposed_view(aw_matrices_view view) {
    const int64_t row_stride = view.row_stride;
    view.row_stride = view.column_stride;
    view.column_stride = row_stride;
    return view;
}

aw_epilogue aw_epilogue_of(const aw_product *product) {
    return (aw_epilogue){.bias = aw_view_of(&product->bias),
                         .alpha = product->alpha,
                         .beta = product->beta,
                         .activation = product->activation};
}

aw_product_args aw_product_args_of(const aw_product *product) {
    return (aw_product_args){.input = aw_batch_of(product->x, product->m),
                             .weight = aw_batch_of(product->w, product->n),
                             .output = aw_batch_of(product->y, product->m),
                             .epilogue = aw_epilogue_of(product),
                             .k = product->k,
                             .m = (int32_t)product->m,
                             .n = (int32_t)product->n,
                             .weight_scales = product->w.scales};
}

bool aw_has_constant_weights(const aw_problem *problem, const aw_product *turned) {
    const aw_product *given = &problem->product;
    /* x may begin where the weights do, so the pointers alone would not tell. */
    return problem->constant_weights && turned->w.data == given->w.data &&
           given->x.data != given->w.data;
}

aw_view aw_dense_view(char *data, aw_dtype dtype, int64_t columns) {
    return (aw_view){.data = data,
                     .row_stride = columns,
                     .column_stride = 1,
                     .dtype = dtype,
                     .vectors = columns % AW_ROW_ALIGNMENT == 0};
}

const char aw_too_many_blocks[] = "it would need more blocks than a launch can have";

aw_entry aw_typed_entry(aw_entry bf16, aw_dtype dtype) {
    return (aw_entry)(bf16 + (dtype == AW_F16) + 2 * (dtype == AW_F32));
}
