#include "quantised_case.h"

#include "stop.h"

#include "util/weight_format.h"

#include "core/elements.h"
#include "core/sizes.h"

const aw_dtype quantised_formats[QUANTISED_FORMATS] = {
    AW_F8_E4M3, AW_INT4_G32, AW_INT4_G64,  AW_INT4_G128, AW_F8_E4M3_CHANNEL,
    AW_MXFP4,   AW_NVFP4,    AW_INT8_G128, AW_INT8_G32,  AW_INT4_G64_ORDERED};

bool case_is_quantised(const test_case *spec) {
    const quantised_spec *q = &spec->quantised;
    return q->first || q->down || q->shared_first || q->shared_down;
}

bool case_allows_fp8(const test_case *spec) {
    if (!spec->fp8.allowed || !aw_is_fp8(spec->quantised.first)) {
        return false;
    }
    return spec->op == AW_OP_DENSE ? spec->product.call == CALL_LINEAR
                                   : (spec->op == AW_OP_EXPERTS || spec->op == AW_OP_MOE) &&
                                         aw_is_fp8(spec->quantised.down);
}

aw_dtype case_weight_dtype(const test_case *spec, role which) {
    const quantised_spec *q = &spec->quantised;
    const aw_dtype formats[ROLE_COUNT] = {[ROLE_W] = q->first,
                                          [ROLE_GATE_UP] = q->first,
                                          [ROLE_DOWN] = q->down,
                                          [ROLE_SHARED_GATE_PROJ] = q->shared_first,
                                          [ROLE_SHARED_UP_PROJ] = q->shared_first,
                                          [ROLE_SHARED_DOWN_PROJ] = q->shared_down};
    return formats[which] == AW_DTYPE_NONE ? spec->dtype : formats[which];
}

void case_set_formats(test_case *spec, aw_dtype routed, aw_dtype shared) {
    spec->quantised.first = spec->quantised.down = routed;
    spec->quantised.shared_first = spec->quantised.shared_down = shared;
}

role role_scaled_by(role scales) {
    static const role weights[] = {
        ROLE_GATE_UP,        ROLE_GATE_UP,          ROLE_DOWN, ROLE_SHARED_GATE_PROJ,
        ROLE_SHARED_UP_PROJ, ROLE_SHARED_DOWN_PROJ, ROLE_W};
    return scales >= ROLE_GATE_UP_SCALES && scales <= ROLE_W_SCALES
               ? weights[scales - ROLE_GATE_UP_SCALES]
               : ROLE_COUNT;
}

aw_tensor scales_tensor(const test_case *spec, role scales, aw_tensor weights) {
    const bool apart = spec->quantised.scaled_apart;
    if (!aw_needs_scales(weights.dtype) || (scales == ROLE_UP_SCALES && !apart)) {
        return (aw_tensor){0};
    }
    int64_t *shape = &weights.shape[weights.rank - 2];
    const aw_format *format = aw_format_of(weights.dtype);
    shape[0] = aw_scale_rows(format, apart && scales <= ROLE_UP_SCALES ? spec->width : shape[0]);
    shape[1] = aw_scale_columns(format, shape[1]);
    const aw_dtype floats = spec->quantised.scale_dtype ? spec->quantised.scale_dtype : AW_F32;
    weights.dtype = format->ordered ? AW_I32 : (int32_t)floats;
    return weights;
}

aw_tensor host_matrix(aw_dtype dtype, int64_t rows, int64_t columns) {
    aw_tensor matrix = weight_tensor(dtype, 0, rows, columns);
    matrix.data = allocate_or_stop(matrix.bytes);
    return matrix;
}
