#include "invariance_suite.h"

#include "check/cases/norm_case.h"
#include "check/cases/stop.h"

/* Of the sizes at which kernels change: up to 17, and up to 257. */
enum { FEW_EDGES = 6, ALL_EDGES = 14 };

bool invariance_fit(const fixture *fix, test_case *spec, int64_t tokens, int64_t parts) {
    spec->invariant = fixture_is_on_gpu(fix) || fix->format_count > 0;
    spec->tokens = 1;
    fixture_fit_tokens(fix, spec);
    const bool accepted = fixture_accepts(fix, spec);
    spec->tokens = tokens;
    spec->parts = parts;
    return accepted;
}

static void try_parts(fixture *fix, test_case spec, int64_t tokens, int64_t parts) {
    if (invariance_fit(fix, &spec, tokens, parts)) {
        fixture_try(fix, spec);
    }
}

/* Sums of `depth` terms into `width` features. Only fractions and fp32 outputs show each change in
 * their order. */
static test_case case_of(fixture *fix, int64_t depth, int64_t width) {
    test_case spec = fixture_case(fix);
    spec.hidden = spec.product.depth = depth;
    spec.width = spec.shared_width = spec.product.features = width;
    spec.product.fractions = spec.product.wide_y = true;
    spec.routes = fix->op == AW_OP_EXPERTS ? ROUTES_SKEWED : ROUTES_RANDOM;
    spec.shared_gate = true;
    spec.fp8.allowed = true; /* which must then go unused */
    if (fix->op == AW_OP_MOE) {
        norm_prepend(&spec, depth);
    } else if (fix->op == AW_OP_ROUTE) {
        spec.experts = width;
        spec.top_k = 8;
    }
    return spec;
}

static int64_t cases_of_each_kind(const fixture *fix) {
    return fix->format_count > 0 ? 1 : fix->dtype_count;
}

/* Several slices of the terms, the last of which ends within a line. */
void invariance_of_ragged_sums(fixture *fix) {
    const bool brief = fix->quick && fixture_is_on_gpu(fix);
    for (int64_t i = 0; i < cases_of_each_kind(fix); i++) {
        test_case spec = case_of(fix, (brief ? 0 : fix->quick ? 1024 : 2048) + 107, 40);
        if (fix->op == AW_OP_DENSE && random_below(&fix->random, 2)) {
            spec.product.alpha = 0.3F;
            spec.product.beta = 0.7F;
        }
        if (fix->op == AW_OP_DENSE && random_below(&fix->random, 2)) {
            spec.product.bias = BIAS_NARROW; /* without one, the factors may change places */
        }
        try_parts(fix, spec, 70, FEW_EDGES);
    }
}

/* Shapes that the decode kernels take too. Rounding to 16 bits hides most changes of order, so
 * there are many outputs. */
void invariance_from_decode_to_prefill(fixture *fix) {
    const bool plain = fix->format_count == 0;
    const int64_t rounds = (fix->op == AW_OP_DENSE || plain) && !fix->quick ? 2 : 1;
    for (int64_t i = 0; i < rounds * cases_of_each_kind(fix) && fixture_is_on_gpu(fix); i++) {
        const bool second = i >= cases_of_each_kind(fix);
        const int64_t depth = second ? 4224 : plain ? 2048 : 1152;
        const int64_t width = second ? 128 : fix->op & PRODUCT_OPS ? 1536 : 384;
        test_case spec = fix->quick ? case_of(fix, 256, 128) : case_of(fix, depth, width);
        /* Hopper's grouped kernels write only 16 bits, and its dense ones store those otherwise. */
        spec.product.wide_y = fix->op == AW_OP_DENSE && (second || fix->quick);
        spec.product.groups = GROUPS_SHORT;
        spec.top_k = fix->op == AW_OP_ROUTE || fix->quick ? spec.top_k : 3;
        try_parts(fix, spec, fix->quick ? 70 : 600, fix->quick ? FEW_EDGES : ALL_EDGES);
    }
}

static void add_layer_options(test_case *spec, int64_t variant) {
    if (variant % 2) {
        norm_prepend(spec, spec->hidden);
    }
    if (variant >= 2) {
        spec->product.alpha = 0.3F;
        spec->product.beta = variant % 2 ? 0 : 0.7F;
        spec->product.bias = BIAS_NARROW;
        spec->product.activation = variant % 2 ? AW_IDENTITY : AW_SILU;
    }
    spec->product.wide_y = variant > 0;
}

/* Each has another way to its logits, its routes or its activations. */
static void add_block_options(test_case *spec, int64_t variant) {
    static const router_spec routers[] = {
        {.score = AW_SIGMOID, .selection_bias = AW_F32, .scale = 2.5F, .wide_weights = true},
        {.logit_bias = AW_F32},
        {.logits_dtype = AW_BF16, .own_input = true},
        {.score = AW_SIGMOID, .wide_weights = true, .own_input = true}};
    static const mlp_spec experts[] = {
        {0},
        {.interleaved = true,
         .limit = 7,
         .slope = 1.702F,
         .up_offset = 1,
         .gate_up_bias = BIAS_NARROW,
         .down_bias = BIAS_NARROW},
        {.activation = AW_GELU_TANH},
        {.activation = AW_RELU2, .ungated = true, .weight_on_input = true}};
    spec->router = routers[variant];
    spec->mlp = experts[variant];
    spec->shared_width *= variant; /* none, and wider than the others */
    spec->shared_gate = variant == 2;
    spec->norm.present = variant == 1;
    spec->in_place = variant == 0;
}

void invariance_with_options(fixture *fix) {
    for (int64_t variant = 0; variant < 4 && fixture_is_on_gpu(fix); variant++) {
        test_case spec = case_of(fix, fix->quick ? 128 : 1024, fix->quick ? 64 : 256);
        spec.dtype = fix->dtypes[variant % 2 % fix->dtype_count];
        (fix->op == AW_OP_DENSE ? add_layer_options : add_block_options)(&spec, variant);
        try_parts(fix, spec, fix->quick ? 70 : 300, fix->quick ? FEW_EDGES : ALL_EDGES);
    }
}

/* The GPU's own choice gets every format, and a forced kernel one. */
void invariance_in_a_large_batch(fixture *fix) {
    const bool on_gpu = fixture_is_on_gpu(fix);
    const bool drawn =
        fix->format_count == 0 || fix->format == fix->formats[fix->op % fix->format_count];
    if (fix->quick    ? !on_gpu || fix->kernel || fix->format_count > 0
        : fix->kernel ? !drawn
                      : !on_gpu) {
        return;
    }
    const int64_t side = !on_gpu || fix->quick ? 40 : 128;
    test_case spec = case_of(fix, side, side);
    spec.product.wide_y = !on_gpu || fix->op == AW_OP_DENSE;
    try_parts(fix, spec, fix->quick ? 1001 : 20001, 50);
}
