#include "fp8_permission.h"

#include "util/message.h"

#include "core/formats.h"
#include "core/status.h"

#include <string.h>

static const char *const scaling_names[] = {"128", "token", "static"};

bool parse_fp8_request(const char *text, fp8_request *request) {
    *request = (fp8_request){0};
    for (aw_fp8_scaling scaling = AW_PER_128; scaling <= AW_STATIC; scaling++) {
        if (strcmp(text, scaling_names[scaling]) == 0) {
            *request = (fp8_request){true, scaling, 6.0F / 448, 20.0F / 448};
        }
    }
    return request->asked || strcmp(text, "none") == 0 ||
           FAIL("--fp8-activations takes 128, token, static or none, not '%s'", text);
}

const char *fp8_request_name(const fp8_request *request) {
    return request->asked ? scaling_names[request->scaling] : "none";
}

const char *fp8_request_words(const fp8_request *request) {
    static const char *const words[] = {"a scale for each 128 columns", "a scale for each token",
                                        "static scales"};
    return words[request->scaling];
}

static aw_tensor scale_at(const float *scale) { return aw_vector(scale, sizeof *scale, AW_F32, 1); }

aw_status open_fp8_permission(aw_context *context, aw_stream stream, fp8_request request,
                              fp8_permission *self) {
    const aw_fp8_desc plain = {.struct_size = sizeof plain, .scaling = request.scaling};
    *self = (fp8_permission){request, NULL, plain, plain, plain};
    if (!request.asked || request.scaling != AW_STATIC) {
        return AW_OK;
    }
    const float values[] = {request.x_scale, request.down_scale};
    AW_TRY(aw_malloc(context, sizeof values, &self->scales));
    self->layer.x_scale = self->experts.x_scale = scale_at(self->scales);
    self->experts.down_scale = scale_at((const float *)self->scales + 1);
    self->on_host.x_scale = scale_at(&self->request.x_scale);
    self->on_host.down_scale = scale_at(&self->request.down_scale);
    return aw_copy_to_device(context, self->scales, values, sizeof values, stream);
}

void close_fp8_permission(aw_context *context, const fp8_permission *self) {
    if (self->scales) {
        (void)aw_free(context, self->scales);
    }
}

void permit_layer(const fp8_permission *self, aw_linear_desc *layer) {
    const bool allowed = self->request.asked && aw_is_fp8(layer->weight.dtype);
    layer->fp8_activations = allowed ? &self->layer : NULL;
}

void permit_block(const fp8_permission *self, bool on_host, aw_moe_desc *block) {
    const bool allowed =
        self->request.asked && aw_is_fp8(block->gate_up.dtype) && aw_is_fp8(block->down.dtype);
    block->fp8_activations = !allowed ? NULL : (on_host ? &self->on_host : &self->experts);
}

static double fp8_weights_of(const aw_tensor *weights) {
    return aw_is_fp8(weights->dtype)
               ? (double)(weights->shape[weights->rank - 2] * weights->shape[weights->rank - 1])
               : 0;
}

double fp8_products(const aw_moe_desc *block, bool with_shared) {
    const double routed = fp8_weights_of(&block->gate_up) + fp8_weights_of(&block->down);
    const double shared = fp8_weights_of(&block->shared_gate_proj) +
                          fp8_weights_of(&block->shared_up_proj) +
                          fp8_weights_of(&block->shared_down_proj);
    return block->fp8_activations ? (double)block->top_k * routed + (with_shared ? shared : 0) : 0;
}
