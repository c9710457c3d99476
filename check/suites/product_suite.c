/* Cases of dense and grouped products, on shapes derived from a kernel's tile. */
#include "check/cases/product_case.h"
#include "check/cases/stop.h"
#include "fp8_suite.h"
#include "quantised_suite.h"
#include "suites.h"

#include "core/sizes.h"

static bool one_in(fixture *fix, int64_t count) { return random_below(&fix->random, count) == 0; }

/* Rows of any length are then aligned, so that a fast kernel takes ragged sizes as they lie. */
static test_case padded_case(fixture *fix) {
    test_case spec = fixture_case(fix);
    for (int i = 0; i < PRODUCT_MATRICES; i++) {
        spec.layouts[product_matrices[i]] = LAYOUT_PADDED;
    }
    spec.product.wide_offsets = one_in(fix, 2);
    return spec;
}

/* Bit i transposes matrix i. */
static void transpose(test_case *spec, int64_t bits) {
    for (int i = 0; i < PRODUCT_MATRICES; i++) {
        spec->product.forms[product_matrices[i]] ^= bits >> i & 1 ? FORM_TRANSPOSED : 0;
    }
}

/* Gives up what a kernel most often refuses, a step at a time, so that the rest is still tested. */
static test_case fitted(const fixture *fix, test_case spec) {
    for (int step = 0; step < 4; step++) {
        test_case next = spec;
        if (step & 1) {
            next.product.depth = aw_round_up(next.product.depth, fix->tile.k);
        }
        if (step & 2) {
            next.product.features = aw_round_up(next.product.features, fix->tile.n);
        }
        fixture_fit_tokens(fix, &next);
        if (fixture_accepts(fix, &next)) {
            return next;
        }
    }
    return spec;
}

static void sweep_fitted(fixture *fix, test_case spec) { fixture_sweep(fix, fitted(fix, spec)); }

enum { SIZES_AROUND = 9 };

static int64_t size_around(int64_t tile, int64_t index) {
    const int64_t sizes[SIZES_AROUND] = {1,        7,        tile - 8,     tile - 1,    tile,
                                         tile + 1, tile + 8, 2 * tile - 1, 3 * tile + 2};
    return aw_max(sizes[index % SIZES_AROUND], 1);
}

/* A kernel may have a body for each count of rows up to 16, and for each multiple of 8 after it. */
static void every_count_of_rows(fixture *fix) {
    const int64_t most = aw_max(fix->tile.m, 32) + 16;
    for (int64_t m = 1; m <= most; m += m < 17 ? 1 : m % 2 ? 7 : 9) {
        for (int64_t transposed = 0; transposed <= (m > 16 ? 3 : 0); transposed += 3) {
            test_case spec = padded_case(fix);
            spec.tokens = m;
            spec.product.groups = GROUPS_ONE;
            transpose(&spec, transposed);
            fixture_sweep(fix, spec);
        }
    }
}

/* Each size in turn: with aligned rows in both orientations, and then packed tight. */
static void sizes_around_the_tile(fixture *fix) {
    const int tile[] = {fix->tile.m, fix->tile.n, fix->tile.k};
    for (int dimension = 0; dimension < 3; dimension++) {
        for (int i = 0; i < 3 * SIZES_AROUND; i++) {
            test_case spec = i / SIZES_AROUND == 2 ? fixture_case(fix) : padded_case(fix);
            int64_t *const sizes[] = {&spec.tokens, &spec.product.features, &spec.product.depth};
            *sizes[dimension] = size_around(tile[dimension], i);
            transpose(&spec, i / SIZES_AROUND == 1 ? 1 + random_below(&fix->random, 7) : 0);
            spec.product.wide_y = one_in(fix, 4);
            fixture_sweep(fix, spec);
        }
    }
}

static void every_transpose_in_both_orders(fixture *fix) {
    const int64_t tokens = fix->tile.m;
    const int64_t features = fix->tile.n;
    const int64_t shapes[][2] = {{1, 2 * features + 8},
                                 {2 * features + 8, 3},
                                 {2 * tokens, 2 * features},
                                 {2 * tokens + 3, 2 * features + 5}};
    for (int64_t i = 0; i < 8 * COUNT_OF(shapes); i++) {
        test_case spec = padded_case(fix);
        spec.product.call = CALL_GEMM;
        spec.tokens = shapes[i / 8][0];
        spec.product.features = shapes[i / 8][1];
        spec.product.depth = i / 8 == 3 ? 211 : 192;
        transpose(&spec, i % 8);
        sweep_fitted(fix, spec);
    }
}

static void vectors_of_any_increment(fixture *fix) {
    for (int64_t i = 0; i < 24; i++) {
        test_case spec = padded_case(fix);
        product_spec *p = &spec.product;
        p->call = CALL_GEMV;
        spec.tokens = 1;
        p->features = i < 8 ? 256 : 203;
        p->depth = i % 8 < 4 ? 192 : 77;
        p->column_major = i & 1;
        p->forms[ROLE_W] = i & 2 ? FORM_TRANSPOSED : 0;
        p->beta = i & 4 ? -2 : 0;
        for (int each = 0; each < PRODUCT_MATRICES && i >= 8; each += 2) {
            const role vector = product_matrices[each];
            spec.layouts[vector] = one_in(fix, 2) ? LAYOUT_SPREAD : LAYOUT_DENSE;
            p->forms[vector] = one_in(fix, 2) ? FORM_REVERSED : 0;
        }
        sweep_fitted(fix, spec);
    }
}

/* Each operand alone in each layout, since a kernel may take it for some operands only. */
static void every_layout(fixture *fix) {
    const role roles[] = {ROLE_X, ROLE_W, ROLE_Y,
                          fix->op == AW_OP_DENSE ? ROLE_BIAS : ROLE_OFFSETS};
    const layout layouts[] = {LAYOUT_ODD_STRIDE, LAYOUT_MISALIGNED, LAYOUT_SPREAD,
                              LAYOUT_BROADCAST};
    for (int i = 0; i < 2 * COUNT_OF(roles) * COUNT_OF(layouts); i++) {
        const role changed = roles[i / 2 % COUNT_OF(roles)];
        test_case spec = fixture_case(fix);
        spec.tokens = 24;
        spec.layouts[changed] = layouts[i / 2 / COUNT_OF(roles)];
        spec.product.forms[changed] ^= i % 2 ? FORM_TRANSPOSED : 0;
        spec.product.bias = changed == ROLE_BIAS ? BIAS_NARROW + i % 2 : BIAS_NONE;
        if (changed != ROLE_Y || spec.layouts[changed] != LAYOUT_BROADCAST) {
            sweep_fitted(fix, spec);
        }
    }
}

static void randomise_epilogue(fixture *fix, product_spec *p) {
    static const float alphas[] = {1, 1, -0.5F, 2};
    static const float betas[] = {0, 0, 1, -0.25F};
    p->wide_y = one_in(fix, 3);
    if (fix->op == AW_OP_GROUPED) {
        return;
    }
    p->alpha = alphas[random_below(&fix->random, COUNT_OF(alphas))];
    p->beta = betas[random_below(&fix->random, COUNT_OF(betas))];
    if (p->call == CALL_LINEAR && one_in(fix, 2)) {
        p->bias = (bias_kind)random_below(&fix->random, BIAS_WIDE + 1);
        p->activation = (aw_activation)random_below(&fix->random, AW_SILU + 1);
    }
}

/* Small, ragged, and long enough for a split sum, whose epilogue is apt to be other code. */
static void shape_for_epilogue(const fixture *fix, test_case *spec, int64_t index) {
    spec->tokens = index % 3 == 1 ? fix->tile.m + 3 : 1 + index % 7;
    spec->product.features = fix->tile.n + (index % 3 == 1 ? 5 : 8);
    spec->product.depth = index % 3 == 2 ? 2048 : 128;
}

static void alpha_and_beta(fixture *fix) {
    static const float pairs[][2] = {{1, 0},       {-0.5F, 0}, {1, 1}, {2, -0.25F},
                                     {0.7F, 1.3F}, {0, 0},     {0, 1}, {0, -2}};
    for (int64_t i = 0; i < 4 * COUNT_OF(pairs); i++) {
        test_case spec = padded_case(fix);
        shape_for_epilogue(fix, &spec, i / 4 + i % 4);
        spec.product.call = CALL_GEMM;
        spec.product.alpha = pairs[i / 4][0];
        spec.product.beta = pairs[i / 4][1];
        spec.product.fractions = i / 4 == 4;
        spec.product.wide_y = i & 1;
        transpose(&spec, i & 2 ? 7 : 0);
        sweep_fitted(fix, spec);
    }
}

static void bias_and_activations(fixture *fix) {
    for (int64_t i = 0; i < 45; i++) {
        test_case spec = padded_case(fix);
        shape_for_epilogue(fix, &spec, i / 15 + 3 * i);
        if (i % 4 == 3) {
            randomise_epilogue(fix, &spec.product);
        }
        spec.product.activation = (aw_activation)(i % 5);
        spec.product.bias = (bias_kind)(i / 5 % 3);
        spec.product.wide_y = i & 1;
        transpose(&spec, one_in(fix, 5) ? 4 : 0);
        sweep_fitted(fix, spec);
    }
}

/* Far from 0 an activation's exp overflows. Near it, fp16's outputs are subnormal. */
static void small_and_large_values(fixture *fix) {
    for (int64_t i = 0; i < 6 * fix->dtype_count; i++) {
        test_case spec = fixture_case(fix);
        spec.scale_log2 = i / fix->dtype_count % 2 ? 7 : -14;
        spec.product.activation = (aw_activation)(AW_GELU + i / fix->dtype_count / 2);
        fixture_sweep(fix, spec);
    }
}

static void a_squared_relu(fixture *fix) {
    for (int64_t i = 0; i < 9; i++) {
        test_case spec = padded_case(fix);
        shape_for_epilogue(fix, &spec, i);
        spec.product.activation = AW_RELU2;
        spec.product.bias = (bias_kind)(i / 3);
        spec.product.wide_y = i & 1;
        sweep_fitted(fix, spec);
    }
}

/* Whole numbers pass through TF32 unharmed, so only fractions show that it was not used unasked. */
static void fractions_keep_their_precision(fixture *fix) {
    for (int64_t i = 0; i < 6 * fix->dtype_count; i++) {
        const int64_t variant = i / fix->dtype_count;
        test_case spec = fixture_case(fix);
        spec.tokens = variant % 3 ? 136 : 2;
        spec.product.depth = variant % 3 == 2 ? 1024 : 64;
        spec.product.fractions = true;
        spec.product.wide_y = variant % 3 != 1;
        spec.product.allow_tf32 = variant >= 3 && fix->op == AW_OP_DENSE;
        sweep_fitted(fix, spec);
    }
}

static void batches_by_strides(fixture *fix) {
    const layout layouts[] = {LAYOUT_DENSE, LAYOUT_PADDED, LAYOUT_INTERLEAVED, LAYOUT_STAGGERED};
    for (int64_t i = 0; i < 32; i++) {
        test_case spec = fixture_case(fix);
        spec.product.call = one_in(fix, 2) ? CALL_GEMM : CALL_LINEAR;
        spec.product.batch = 2 + i % 3;
        spec.tokens = i & 16 ? fix->tile.m + 8 : 1 + 3 * (i % 3 == 0);
        spec.product.features = fix->tile.n + 8;
        spec.product.depth = i % 5 ? 136 : 1024;
        spec.product.forms[ROLE_X] |= i & 1 ? FORM_SHARED : 0;
        spec.product.forms[ROLE_W] |= i & 2 ? FORM_SHARED : 0;
        for (int each = 0; each < PRODUCT_MATRICES; each++) {
            spec.layouts[product_matrices[each]] = layouts[i / 4 % 4];
        }
        transpose(&spec, one_in(fix, 2) ? random_below(&fix->random, 8) : 0);
        randomise_epilogue(fix, &spec.product);
        sweep_fitted(fix, spec);
    }
}

/* The host cannot see how a matrix behind a pointer is aligned. Staggered, only some are. */
static void batches_by_pointers(fixture *fix) {
    for (int64_t i = 0; i < 21; i++) {
        test_case spec = padded_case(fix);
        spec.product.call = CALL_GEMM;
        spec.product.batch = i == 6 ? 1 : 9;
        spec.tokens = i % 2 ? 3 : 40;
        spec.product.features = 72;
        for (int each = 0; each < PRODUCT_MATRICES; each++) {
            if ((i % 7 + 1) >> each & 1) {
                spec.product.forms[product_matrices[each]] |= FORM_POINTERS;
                spec.layouts[product_matrices[each]] = i < 7 ? LAYOUT_PADDED : LAYOUT_STAGGERED;
            }
        }
        spec.product.forms[ROLE_W] |= i % 5 == 4 ? FORM_SHARED : 0;
        transpose(&spec, i >= 14 ? random_below(&fix->random, 8) : 0);
        randomise_epilogue(fix, &spec.product);
        sweep_fitted(fix, spec);
    }
}

/* More than a grid's second and third dimensions can count. */
static void many_small_products(fixture *fix) {
    for (int i = 0; i < 3; i++) {
        test_case spec = fixture_case(fix);
        spec.product.call = CALL_GEMM;
        spec.product.batch = i == 0 ? 700 : 66000;
        spec.tokens = i == 0 ? 16 : 2;
        spec.product.features = i == 0 ? 32 : 8;
        spec.product.depth = i == 0 ? 64 : 8;
        spec.product.forms[ROLE_Y] |= i == 2 ? FORM_POINTERS : 0;
        fixture_fit_tokens(fix, &spec);
        fixture_sweep(fix, spec);
    }
}

/* From fewer steps than a pipeline has stages to several turns of it, and uneven splits. */
static void sums_that_wrap_the_pipeline(fixture *fix) {
    static const int64_t steps[] = {3, 4, 5, 6, 7, 8, 9, 13, 17, 33, 67, 131};
    const int64_t step = aw_min(aw_max(fix->tile.k, 32), 128);
    for (int64_t i = 0; i < 2 * COUNT_OF(steps); i++) {
        test_case spec = padded_case(fix);
        spec.tokens = i % 2 ? fix->tile.m + 1 : 2;
        spec.product.features = fix->tile.n + 8;
        spec.product.depth = steps[i / 2] * step - (i % 4 == 3 ? 11 : 0);
        spec.product.batch = aw_min(spec.product.batch, 2);
        spec.product.wide_y = i % 3;
        transpose(&spec, i % 5 == 4 ? 3 : 0);
        sweep_fitted(fix, spec);
    }
}

/* With a tile for every second processor, split-K's blocks get unequal shares of a tile's rows. */
static void rows_shared_between_split_sums(fixture *fix) {
    static const int64_t rows[] = {40, 105, 200};
    for (int i = 0; i < COUNT_OF(rows); i++) {
        test_case spec = padded_case(fix);
        spec.tokens = rows[i];
        spec.product.features = 64 * aw_max(fix->device->props->processors / 2, 1) - 8;
        spec.product.depth = 256;
        spec.product.batch = 1;
        spec.product.wide_y = i == 1;
        sweep_fitted(fix, spec);
    }
}

/* A block that stays takes its pipeline from one tile into the next, here at an odd stage. */
static void several_tiles_for_each_block(fixture *fix) {
    const int64_t tiles = 3 * (int64_t)fix->device->props->processors + 7;
    const int64_t tokens = fix->tile.m;
    const int64_t features = aw_max(fix->tile.n, 64);
    /* Tiles down, tiles across and matrices, at least `tiles` in all. */
    const int64_t grids[][3] = {{1, tiles, 1}, {19, tiles / 19 + 1, 1}, {1, 3, tiles / 3 + 1}};
    for (int i = 0; i < COUNT_OF(grids); i++) {
        test_case spec = padded_case(fix);
        product_spec *p = &spec.product;
        spec.tokens = i == 1 ? grids[i][0] * tokens - 3 : aw_min(tokens, i ? 24 : 3);
        p->features = grids[i][1] * features - 8;
        p->batch = grids[i][2];
        p->depth = i == 1 ? 320 : 192;
        if (fix->op == AW_OP_GROUPED) {
            spec.tokens *= p->batch;
            p->batch = i == 1 ? 7 : p->batch;
        } else if (i != 1) {
            randomise_epilogue(fix, p);
        }
        sweep_fitted(fix, spec);
    }
}

static void patterns_of_groups(fixture *fix) {
    static const int64_t groups[] = {1, 9, 70};
    for (int i = 0; i < COUNT_OF(groups) * (GROUPS_BAD + 1); i++) {
        test_case spec = padded_case(fix);
        spec.product.groups = (group_pattern)(i % (GROUPS_BAD + 1));
        spec.product.group_tile = fix->tile.m;
        spec.product.batch = groups[i / (GROUPS_BAD + 1)];
        spec.product.features = fix->tile.n + 8;
        spec.product.wide_y = one_in(fix, 4);
        spec.tokens = 7 * (int64_t)fix->tile.m + 5;
        sweep_fitted(fix, spec);
    }
}

/* Around the sizes of a warp and of a block that scan the offsets, with few rows and with many. */
static void counts_of_groups(fixture *fix) {
    static const int64_t groups[] = {2, 31, 32, 33, 64, 65, 128, 257, 513, 1025, 2500};
    for (int i = 0; i < 2 * COUNT_OF(groups); i++) {
        test_case spec = fixture_case(fix);
        spec.product.batch = groups[i / 2];
        spec.product.features = 16;
        spec.product.depth = 64;
        spec.product.groups = i % 4 == 3 ? GROUPS_BAD : GROUPS_RANDOM;
        spec.tokens = i % 2 ? 2 * groups[i / 2] + 1 : 8;
        sweep_fitted(fix, spec);
    }
}

/* From 1 to limit, small values being as likely as large ones in ratio. */
static int64_t random_size(fixture *fix, int64_t limit) {
    return 1 + random_below(&fix->random, aw_max(limit >> random_below(&fix->random, 6), 1));
}

static test_case random_case(fixture *fix) {
    static const layout layouts[] = {LAYOUT_DENSE,      LAYOUT_PADDED,     LAYOUT_INTERLEAVED,
                                     LAYOUT_ODD_STRIDE, LAYOUT_MISALIGNED, LAYOUT_STAGGERED};
    test_case spec = padded_case(fix);
    product_spec *p = &spec.product;
    const bool aligned = one_in(fix, 2);
    spec.tokens = random_size(fix, 600);
    p->features = aw_round_up(random_size(fix, 600), aligned ? 8 : 1);
    p->depth = aw_round_up(random_size(fix, 1200), aligned ? 8 : 1);
    p->call = one_in(fix, 2) ? CALL_GEMM : CALL_LINEAR;
    p->fractions = one_in(fix, 4);
    if (fix->op == AW_OP_GROUPED) {
        p->batch = random_size(fix, 24);
        p->groups = (group_pattern)random_below(&fix->random, GROUPS_BAD + 1);
        p->group_tile = fix->tile.m;
    } else if (one_in(fix, 4)) {
        p->batch = random_size(fix, 12);
    }
    for (int i = 0; i < PRODUCT_MATRICES; i++) {
        spec.layouts[product_matrices[i]] =
            layouts[random_below(&fix->random, aligned ? 3 : COUNT_OF(layouts))];
    }
    transpose(&spec, one_in(fix, 2) ? random_below(&fix->random, 8) : 0);
    randomise_epilogue(fix, p);
    return spec;
}

/* A kernel that takes few kinds of problem is offered more of them. */
static void random_shapes(fixture *fix) {
    for (int offered = 0, taken = 0; offered < 400 && taken < 40; offered++) {
        const test_case spec = fitted(fix, random_case(fix));
        taken += fixture_accepts(fix, &spec);
        fixture_sweep(fix, spec);
    }
}

static const fixture_test tests[] = {
    FIXTURE_TEST(every_count_of_rows, PRODUCT_OPS),
    FIXTURE_TEST(sizes_around_the_tile, PRODUCT_OPS),
    FIXTURE_TEST(every_transpose_in_both_orders, PRODUCT_OPS),
    FIXTURE_TEST(vectors_of_any_increment, AW_OP_DENSE),
    FIXTURE_TEST(every_layout, PRODUCT_OPS),
    FIXTURE_TEST(alpha_and_beta, AW_OP_DENSE),
    FIXTURE_TEST(bias_and_activations, AW_OP_DENSE),
    FIXTURE_TEST(small_and_large_values, AW_OP_DENSE),
    FIXTURE_TEST(fractions_keep_their_precision, PRODUCT_OPS),
    FIXTURE_TEST(batches_by_strides, AW_OP_DENSE),
    FIXTURE_TEST(batches_by_pointers, AW_OP_DENSE),
    FIXTURE_TEST(many_small_products, AW_OP_DENSE),
    FIXTURE_TEST(sums_that_wrap_the_pipeline, PRODUCT_OPS),
    FIXTURE_TEST(rows_shared_between_split_sums, AW_OP_DENSE),
    FIXTURE_TEST(several_tiles_for_each_block, PRODUCT_OPS),
    FIXTURE_TEST(patterns_of_groups, AW_OP_GROUPED),
    FIXTURE_TEST(counts_of_groups, AW_OP_GROUPED),
    FIXTURE_TEST(random_shapes, PRODUCT_OPS),
    QUANTISED_SUITE(PRODUCT_OPS),
    QUANTISED_TEST(every_count_of_rows, PRODUCT_OPS, IN_EVERY_FORMAT),
    QUANTISED_TEST(sizes_around_the_tile, PRODUCT_OPS, IN_SOME_FORMAT),
    QUANTISED_TEST(alpha_and_beta, AW_OP_DENSE, IN_SOME_FORMAT),
    QUANTISED_TEST(bias_and_activations, AW_OP_DENSE, IN_SOME_FORMAT),
    QUANTISED_TEST(batches_by_strides, AW_OP_DENSE, IN_SOME_FORMAT),
    QUANTISED_TEST(sums_that_wrap_the_pipeline, PRODUCT_OPS, IN_SOME_FORMAT),
    QUANTISED_TEST(several_tiles_for_each_block, PRODUCT_OPS, IN_SOME_FORMAT),
    QUANTISED_TEST(patterns_of_groups, AW_OP_GROUPED, IN_SOME_FORMAT),
    QUANTISED_TEST(random_shapes, PRODUCT_OPS, IN_SOME_FORMAT),
    QUANTISED_TEST(every_layout, PRODUCT_OPS, IN_FP8),
    FIXTURE_TEST(a_squared_relu, AW_OP_DENSE),
    QUANTISED_TEST(a_squared_relu, AW_OP_DENSE, IN_SOME_FORMAT),
    FP8_SUITE(AW_OP_DENSE),
};

const trial_suite product_suite = {tests, COUNT_OF(tests)};
