/* A problem's tensors as the kernels take them. */
#ifndef AW_COMMON_VIEWS_H
#define AW_COMMON_VIEWS_H

#include "common/activation.h"
#include "common/args.h"
#include "core/product.h"
#include "cuda/launch.h"

/* A tensor's last two dimensions; a vector is one row. */
aw_view aw_view_of(const aw_tensor *tensor);
aw_view aw_first_of(const aw_weight *weight);
aw_weight_stack aw_stack_of(const aw_weight *weight);
aw_view aw_dense_view(char *data, aw_dtype dtype, int64_t columns);

/* A batch of matrices with this many rows each. */
aw_batch aw_batch_of(aw_matrices_view view, int64_t rows);

aw_matrices_view aw_transposed_view(aw_matrices_view view);

/* Whether each row is contiguous and aligned to 16 bytes, as far as the host can tell. */
bool aw_has_vector_rows(aw_matrices_view view, int64_t rows);

aw_epilogue aw_epilogue_of(const aw_product *product);
aw_product_args aw_product_args_of(const aw_product *product);

/* Whether the weights of `turned`, the product or its transpose, may be read early. */
bool aw_has_constant_weights(const aw_problem *problem, const aw_product *turned);

/* The refusal of a problem past the limit of a grid. */
extern const char aw_too_many_blocks[];

/* The entry point for a type, given the one for bf16. */
aw_entry aw_typed_entry(aw_entry bf16, aw_dtype dtype);

#endif
