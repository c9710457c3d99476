/* What aw_linear and aw_linear_allreduce share. */
#ifndef AW_OPS_LINEAR_H
#define AW_OPS_LINEAR_H

#include "ops/call.h"

/* A reader of an aw_linear_desc that stops before aw_finish_product, so the product keeps the
 * caller's shape. */
aw_status aw_check_linear(const void *given, aw_call *call);

#endif
