/* The order of summation that a call must keep to, if its tokens' bits are not to depend on their
 * batch. */
#ifndef AW_DISPATCH_ORDER_H
#define AW_DISPATCH_ORDER_H

#include "core/kernel.h"
#include "dispatch/tuning_file.h"

/* It follows from the device, the types and the weights, never from the count or the layout of the
 * tokens. On the CPU the tuning, which may be NULL, has a say unless the problem is invariant.
 * AW_NO_ORDER leaves the choice free. */
aw_sum_order aw_order_for(const aw_device_props *props, const aw_problem *problem,
                          const aw_tuning_file *tuning);

#endif
