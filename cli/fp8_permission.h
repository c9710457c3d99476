/* A command's permission for FP8 activations: its option, and the descriptors that calls get. */
#ifndef CLI_FP8_PERMISSION_H
#define CLI_FP8_PERMISSION_H

#include "checkpoint/block/fp8_inputs.h"

/* 128, token, static or none. Static scales suit random tokens. On failure prints why. */
bool parse_fp8_request(const char *text, fp8_request *request);

/* As that takes it. */
const char *fp8_request_name(const fp8_request *request);

/* Such as "a scale for each token". */
const char *fp8_request_words(const fp8_request *request);

/* All zeros permits nothing. It must stay where it is once it is open. */
typedef struct fp8_permission {
    fp8_request request;
    void *scales;                 /* on the device */
    aw_fp8_desc layer;            /* on the device */
    aw_fp8_desc experts, on_host; /* the same, and for the reference */
} fp8_permission;

/* Close it whatever the result. */
aw_status open_fp8_permission(aw_context *context, aw_stream stream, fp8_request request,
                              fp8_permission *self);
void close_fp8_permission(aw_context *context, const fp8_permission *self);

/* Each gives the call the permission if there is one, and its weights are FP8. */
void permit_layer(const fp8_permission *self, aw_linear_desc *layer);
void permit_block(const fp8_permission *self, bool on_host, aw_moe_desc *block);

/* The multiply-adds of one token that the block's permission covers. */
double fp8_products(const aw_moe_desc *block, bool with_shared);

#endif
