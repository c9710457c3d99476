/* A block's calls: aw_moe for its first set of experts, and aw_experts on the same routes for each
 * other. Where there are several, each writes a term of its own, and y is their sum. */
#ifndef CLI_BLOCK_SETS_H
#define CLI_BLOCK_SETS_H

#include "block.h"
#include "core/kernel.h"

/* The bytes of block_buffers' terms. 0 with one set. */
int64_t terms_bytes(const device_block *block);

/* Once, before the first call. */
aw_status prepare_terms(const device_block *block);

/* Any but the first set's is for experts_of. */
aw_moe_desc describe_set(const device_block *block, const block_buffers *buffers, int set,
                         call_rules *rules);

aw_status size_workspace(const device_block *block, int64_t *bytes);

/* The kernel of a set's call; NULL if there is nothing to compute. */
aw_status kernel_of_set(const device_block *block, int set, const aw_kernel **kernel);

/* Enqueues them all on the block's stream, with its workspace. */
aw_status call_block(const device_block *block, const block_buffers *buffers);

#endif
