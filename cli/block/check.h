/* Judges one call of a block against the float64 reference. */
#ifndef CLI_BLOCK_CHECK_H
#define CLI_BLOCK_CHECK_H

#include "block.h"
#include "check/reference/moe_check.h"

/* The host memory that the check fills with weights fetched from a GPU. */
int64_t check_host_bytes(const device_block *block);

/* host has the call's x, router_x, y, ids and terms. Every token must be finite, and a sample of
 * them right. Of several sets, the report has the worst figures. On failure prints why. */
bool check_block(const device_block *block, const block_buffers *host, check_report *report);

/* The first of a block's tokens with a NaN or an infinity among these host values, or -1. */
int64_t first_non_finite_token(const device_block *block, const void *values);

#endif
