/* Cases of the residual add and RMSNorm: alone, and as the first step of a layer or of the block.
 * Alone it belongs to no kernel, so it goes with the routing, of which a GPU has one. */
#include "check/cases/norm_case.h"
#include "check/cases/stop.h"
#include "suites.h"

#include "core/sizes.h"

enum { FIRST_STEP_OPS = AW_OP_DENSE | AW_OP_MOE, NORM_OPS = FIRST_STEP_OPS | AW_OP_ROUTE };

static bool one_in(fixture *fix, int64_t count) { return random_below(&fix->random, count) == 0; }

static bool is_alone(const fixture *fix) { return fix->op == AW_OP_ROUTE; }

/* Before a kernel that cannot fuse it, the norm is the launch that is tested alone. */
static bool has_its_own_norm(const fixture *fix) {
    return is_alone(fix) ||
           (fix->kernel ? fix->kernel->fuses_norm != NULL : fixture_is_on_gpu(fix));
}

static int64_t fusable_tokens(const fixture *fix, int64_t tokens_if_alone) {
    return is_alone(fix) ? tokens_if_alone : 1;
}

/* With any of the options that leave a norm fit to be fused. */
static test_case normed_case(fixture *fix, int64_t tokens, int64_t width) {
    test_case spec = fixture_case(fix);
    if (is_alone(fix)) {
        const bool unguarded = spec.unguarded;
        spec = norm_alone(spec.dtype, tokens, width);
        spec.unguarded = unguarded;
    } else {
        spec.tokens = tokens;
        spec.shared_width = one_in(fix, 2) ? 64 : 0;
        norm_prepend(&spec, width);
    }
    spec.norm.adds = !one_in(fix, 4);
    spec.norm.zero_centered = one_in(fix, 2);
    spec.norm.epsilon = one_in(fix, 2) ? 1e-6F : (one_in(fix, 2) ? 0.0F : 0.5F);
    return spec;
}

/* Around a thread's 16 bytes, a warp's and a block's, for 32 and 64 lanes and in every type. */
static void every_width(fixture *fix) {
    static const int64_t widths[] = {1,   3,   7,    8,    9,    127,  255,  256,  257,
                                     511, 513, 1000, 1025, 2048, 2049, 2056, 4099, 20000};
    for (int64_t i = 0; i < COUNT_OF(widths) * fix->dtype_count; i++) {
        test_case spec = normed_case(fix, 1 + i % 4, widths[i / fix->dtype_count]);
        spec.norm.wide_weight = one_in(fix, 3);
        spec.norm.x_in_place = one_in(fix, 3);
        spec.norm.sum_in_place = one_in(fix, 3);
        /* The next row would hide a read past a row's end. Padding holds NaN, which shows it. */
        const layout arrangement = one_in(fix, 3) ? LAYOUT_DENSE : LAYOUT_PADDED;
        for (role each = 0; each < ROLE_COUNT; each++) {
            spec.layouts[each] = arrangement;
        }
        fixture_try(fix, spec);
    }
}

/* Several of the CPU's tasks, and more blocks than 16 bits count. */
static void many_tokens(fixture *fix) {
    fixture_try(fix, normed_case(fix, 301, 264));
    if (!fix->quick) {
        fixture_try(fix, normed_case(fix, 66000, 8));
    }
}

/* Hopper fuses one token's, in rounds of 2048 columns. */
static void sizes_around_what_is_fused(fixture *fix) {
    static const int64_t sizes[][2] = {
        {1, 2048}, {3, 320},  {17, 256}, {1, 64},   {1, 192},  {1, 256}, {1, 1088}, {1, 2880},
        {1, 4096}, {1, 4160}, {1, 7168}, {1, 8192}, {1, 8256}, {2, 576}, {8, 1024}, {16, 512}};
    const bool all = has_its_own_norm(fix);
    for (int64_t i = 0; i < (all ? COUNT_OF(sizes) * fix->dtype_count : 3); i++) {
        const int64_t *size = sizes[all ? i / fix->dtype_count : i];
        fixture_try(fix, normed_case(fix, size[0], size[1]));
    }
}

/* Every block works the norm out for itself, and one of them writes it. */
static void few_blocks_and_many(fixture *fix) {
    const int64_t rounds = (int64_t)fix->tile.n * fix->device->props->processors;
    const int64_t features[] = {1, 4, 16, 17, rounds + 24, 3 * rounds + 1};
    const int64_t experts[] = {1, 16, 17, 40, 256, 1000};
    for (int i = 0; has_its_own_norm(fix) && i < COUNT_OF(features); i++) {
        test_case spec = normed_case(fix, 1, i % 3 ? 512 : 128);
        spec.product.features = features[i];
        spec.experts = experts[i];
        spec.top_k = aw_min(spec.experts, 8);
        fixture_sweep(fix, spec);
    }
}

/* Bit 0 widens the weight, and the next two put x and the sum in place. Each rules fusing out. */
static void wide_weights_and_in_place(fixture *fix) {
    for (int bits = has_its_own_norm(fix) ? 1 : 7; bits < 8; bits++) {
        test_case spec =
            normed_case(fix, fusable_tokens(fix, 1 + bits % 3), is_alone(fix) ? 4360 : 1024);
        spec.norm.adds = true;
        spec.norm.wide_weight = bits & 1;
        spec.norm.x_in_place = bits & 2;
        spec.norm.sum_in_place = bits & 4;
        fixture_try(fix, spec);
    }
}

static void every_layout(fixture *fix) {
    static const role roles[] = {ROLE_NORM_X, ROLE_RESIDUAL, ROLE_NORM_WEIGHT, ROLE_SUM, ROLE_X};
    static const layout layouts[] = {LAYOUT_PADDED,     LAYOUT_ODD_STRIDE, LAYOUT_MISALIGNED,
                                     LAYOUT_TRANSPOSED, LAYOUT_SPREAD,     LAYOUT_BROADCAST};
    for (int i = 0; has_its_own_norm(fix) && i < COUNT_OF(roles) * COUNT_OF(layouts); i++) {
        const role changed = roles[i % COUNT_OF(roles)];
        test_case spec = normed_case(fix, fusable_tokens(fix, 3), 320);
        spec.norm.adds = true;
        spec.norm.wide_weight = is_alone(fix) && one_in(fix, 2);
        spec.layouts[changed] = layouts[i / COUNT_OF(roles)];
        if (spec.layouts[changed] != LAYOUT_BROADCAST || !case_is_output(&spec, changed)) {
            fixture_try(fix, spec);
        }
    }
}

/* The squares of the small ones vanish in fp16, and those of the large ones overflow it. */
static void small_and_large_inputs(fixture *fix) {
    for (int64_t i = 0; has_its_own_norm(fix) && i < 2 * fix->dtype_count; i++) {
        test_case spec = normed_case(fix, fusable_tokens(fix, 2), 512);
        spec.scale_log2 = (i < fix->dtype_count ? 1 : -1) * (spec.dtype == AW_F16 ? 12 : 40);
        spec.norm.epsilon = 0;
        fixture_try(fix, spec);
    }
}

static void options_of_the_call(fixture *fix) {
    for (int i = 0; i < 2; i++) {
        test_case spec = normed_case(fix, i ? 1 : fix->tile.m + 3, 256);
        spec.product.alpha = 0.5F;
        spec.product.beta = i ? 0.25F : 0;
        spec.product.bias = BIAS_NARROW;
        spec.product.activation = AW_SILU;
        spec.product.wide_y = i;
        spec.map_dtype = AW_I32;
        spec.absent_experts = 2;
        fixture_fit_tokens(fix, &spec);
        fixture_try(fix, spec);
    }
}

static const fixture_test tests[] = {
    FIXTURE_TEST(every_width, AW_OP_ROUTE),
    FIXTURE_TEST(many_tokens, AW_OP_ROUTE),
    FIXTURE_TEST(sizes_around_what_is_fused, FIRST_STEP_OPS),
    FIXTURE_TEST(few_blocks_and_many, FIRST_STEP_OPS),
    FIXTURE_TEST(wide_weights_and_in_place, NORM_OPS),
    FIXTURE_TEST(every_layout, NORM_OPS),
    FIXTURE_TEST(small_and_large_inputs, NORM_OPS),
    FIXTURE_TEST(options_of_the_call, FIRST_STEP_OPS),
    QUANTISED_TEST(options_of_the_call, FIRST_STEP_OPS, IN_EVERY_FORMAT),
};

const trial_suite norm_suite = {tests, COUNT_OF(tests)};
