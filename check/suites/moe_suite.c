/* Cases of the MoE operations, on shapes derived from a kernel's tile. A case varies one thing and
 * keeps the rest small, so that the reference can see every token. */
#include "check/cases/stop.h"
#include "fp8_suite.h"
#include "option_suite.h"
#include "quantised_suite.h"
#include "suites.h"

#include "core/sizes.h"

static const aw_dtype float_types[] = {AW_BF16, AW_F16, AW_F32};

/* Kernels take different multiples, so each edge is probed at each of these distances. */
static const int64_t offsets[] = {0, -8, 8, -1, 1, -64, 64};

static int64_t pick(fixture *fix, const int64_t *values, int64_t count) {
    return values[random_below(&fix->random, count)];
}

static bool one_in(fixture *fix, int64_t odds) { return random_below(&fix->random, odds) == 0; }

/* The smallest H and I of which the kernel makes a matrix product: for cases with many routes. */
static void make_thin(const fixture *fix, test_case *spec) {
    test_case probe = case_plain(spec->op, spec->dtype);
    probe.tokens = 1;
    probe.hidden = probe.width = 16;
    spec->hidden = spec->width = fixture_accepts(fix, &probe) ? 16 : 64;
}

static void rows_around_the_tile(fixture *fix) {
    const int64_t tile = fix->tile.m;
    const int64_t edges[] = {0, tile / 2, tile, 2 * tile, 3 * tile};
    for (int64_t edge = 0; edge < COUNT_OF(edges); edge++) {
        for (int64_t i = 0; i < (edge == 2 ? 5 : 3); i++) {
            test_case spec = fixture_case(fix);
            spec.tokens = edges[edge] + (const int64_t[]){1, 0, -1, 8, -8}[i];
            spec.routes = ROUTES_SAME;
            spec.experts = 3;
            spec.top_k = 1 + i % 2;
            spec.shared_width = i % 2 ? 0 : 64;
            if (spec.tokens > 0) {
                fixture_sweep(fix, spec);
            }
        }
    }
}

/* Decoding: each count may take another instance of a kernel. */
static void every_small_batch(fixture *fix) {
    for (int64_t tokens = 1; tokens <= 18; tokens++) {
        test_case spec = fixture_case(fix);
        spec.tokens = tokens;
        spec.experts = 12;
        spec.top_k = tokens % 3 ? 8 : 3;
        spec.shared_width = tokens % 4 ? 64 : 0;
        fixture_sweep(fix, spec);
    }
}

/* Expert e gets e rows. A kernel that limits the routes gets the ladder in several pieces. */
static void every_count_of_rows(fixture *fix) {
    const int64_t end = aw_max(2 * (int64_t)fix->tile.m, 16) + 3;
    for (int64_t first = 0; first < end;) {
        test_case spec = fixture_case(fix);
        make_thin(fix, &spec);
        spec.routes = ROUTES_LADDER;
        spec.first_rows = first;
        spec.top_k = 4;
        spec.experts = aw_min(end - first, 96) + 1;
        do {
            spec.experts--;
            const int64_t routes = spec.experts * (2 * first + spec.experts - 1) / 2;
            spec.tokens = aw_max(aw_ceil_div(routes, spec.top_k), 1);
        } while (spec.experts > 1 && !fixture_accepts(fix, &spec));
        fixture_sweep(fix, spec);
        first += spec.experts;
    }
}

typedef enum dimension { HIDDEN, WIDTH, SHARED_WIDTH } dimension;

static void try_size(fixture *fix, dimension which, int64_t size) {
    test_case spec = fixture_case(fix);
    spec.experts = 3;
    spec.tokens = one_in(fix, 3) ? 1 : 7;
    spec.shared_width = one_in(fix, 2) ? 64 : 0;
    *(which == HIDDEN ? &spec.hidden : (which == WIDTH ? &spec.width : &spec.shared_width)) = size;
    /* The next row would hide a read past a row's end. Padding holds NaN, which shows it. */
    const layout arrangement = one_in(fix, 2) ? LAYOUT_PADDED : LAYOUT_DENSE;
    for (role each = 0; each < ROLE_COUNT; each++) {
        spec.layouts[each] = arrangement;
    }
    fixture_sweep(fix, spec);
}

/* Each of H, I and S counts weight rows in one product and columns of the sum in the other. A tile
 * of gate and up rows covers half as many features. */
static void sweep_dimension(fixture *fix, dimension which) {
    const int64_t features = fix->tile.n;
    const int64_t depth = fix->tile.k;
    const int64_t edges[] = {0,         features / 2, features, depth, 2 * features,
                             2 * depth, 3 * features};
    int64_t tried[COUNT_OF(edges) * COUNT_OF(offsets)];
    int64_t count = 0;
    for (int64_t edge = 0; edge < COUNT_OF(edges); edge++) {
        for (int64_t i = 0; i < (edge < 4 ? COUNT_OF(offsets) : 3); i++) {
            const int64_t size = edges[edge] + offsets[i];
            bool is_new = size > 0;
            for (int64_t earlier = 0; earlier < count; earlier++) {
                is_new = is_new && tried[earlier] != size;
            }
            if (is_new) {
                tried[count++] = size;
                try_size(fix, which, size);
            }
        }
    }
}

static void hidden_around_the_tile(fixture *fix) { sweep_dimension(fix, HIDDEN); }
static void width_around_the_tile(fixture *fix) { sweep_dimension(fix, WIDTH); }
static void shared_width_around_the_tile(fixture *fix) { sweep_dimension(fix, SHARED_WIDTH); }

static void every_size_ragged_at_once(fixture *fix) {
    for (int64_t i = 1; i < COUNT_OF(offsets); i++) {
        test_case spec = fixture_case(fix);
        const int64_t edge = aw_max(aw_min(aw_max(fix->tile.n, fix->tile.k), 256), 128);
        spec.routes = ROUTES_SAME;
        spec.experts = 2;
        spec.tokens = fix->tile.m + 3;
        spec.hidden = edge + offsets[i];
        spec.width = edge - offsets[i];
        spec.shared_width = edge + offsets[i];
        fixture_fit_tokens(fix, &spec);
        fixture_sweep(fix, spec);
    }
}

/* A prime count of steps ends on another stage of the pipeline in each tile. */
static void sums_that_wrap_the_pipeline(fixture *fix) {
    const int64_t length = aw_min(37 * aw_round_up(fix->tile.k, 64), INT64_C(149) * 64);
    for (int64_t i = 0; i < (fix->op == AW_OP_MOE ? 6 : 4); i++) {
        test_case spec = fixture_case(fix);
        spec.experts = 3;
        spec.tokens = i % 2 ? fix->tile.m + 1 : 2;
        spec.shared_width = i % 2 ? 0 : 64;
        *(i < 2 ? &spec.hidden : (i < 4 ? &spec.width : &spec.shared_width)) = length + i % 2 * 8;
        fixture_fit_tokens(fix, &spec);
        fixture_sweep(fix, spec);
    }
}

/* Persistent blocks carry barriers and buffers over from one tile to the next. */
static void several_tiles_for_each_block(fixture *fix) {
    const int64_t tiles = 4 * (int64_t)fix->device->props->processors + 5;
    const int64_t features = aw_round_up(fix->tile.n, 64);
    /* Many experts of a row or two; */
    test_case spec = fixture_case(fix);
    spec.experts = spec.tokens = tiles;
    spec.hidden = 3 * aw_min(aw_round_up(fix->tile.k, 64), 128);
    fixture_fit_tokens(fix, &spec);
    fixture_try(fix, spec);
    /* a few experts of many full tiles; */
    spec = fixture_case(fix);
    spec.experts = 7;
    spec.top_k = 4;
    spec.tokens = tiles * fix->tile.m / spec.top_k;
    spec.shared_width = 128;
    fixture_fit_tokens(fix, &spec);
    fixture_sweep(fix, spec);
    /* and several tiles of features in both products, with uneven rows. */
    spec = fixture_case(fix);
    spec.experts = aw_ceil_div(tiles, 12);
    spec.hidden = spec.width = aw_min(3 * features, 512);
    spec.shared_width = 2 * spec.width;
    spec.routes = ROUTES_SKEWED;
    spec.top_k = aw_min(4, spec.experts);
    spec.tokens = spec.experts * fix->tile.m / 2 + 1;
    fixture_fit_tokens(fix, &spec);
    fixture_sweep(fix, spec);
}

/* H and I of a real model, so that a kernel splits the work as it will in use. */
static void real_widths(fixture *fix) {
    const int64_t tokens[] = {1, 4, 33};
    for (int64_t i = 0; i < (fixture_is_on_gpu(fix) ? COUNT_OF(tokens) : 1); i++) {
        test_case spec = fixture_case(fix);
        spec.tokens = tokens[i];
        spec.hidden = 2048;
        spec.width = spec.shared_width = i == 0 ? 512 : 128;
        spec.experts = i == 0 ? 8 : 12;
        spec.top_k = fixture_is_on_gpu(fix) ? 8 : 2;
        fixture_sweep(fix, spec);
    }
}

static void counts_of_experts_and_routes(fixture *fix) {
    static const struct {
        int64_t experts, top_k, tokens;
    } counts[] = {{257, 8, 40}, {1, 1, 1},     {1, 1, 37},   {2, 2, 3},    {24, 1, 9},
                  {24, 24, 3},  {31, 5, 6},    {32, 32, 2},  {33, 33, 2},  {60, 4, 50},
                  {60, 40, 3},  {64, 8, 4},    {65, 65, 1},  {128, 8, 30}, {256, 8, 1},
                  {256, 8, 33}, {257, 257, 1}, {512, 10, 9}, {1024, 2, 3}, {1025, 70, 2},
                  {5000, 6, 2}, {5000, 8, 700}};
    for (int64_t i = 0; i < COUNT_OF(counts); i++) {
        test_case spec = fixture_case(fix);
        make_thin(fix, &spec);
        spec.experts = counts[i].experts;
        spec.top_k = counts[i].top_k;
        spec.tokens = counts[i].tokens;
        spec.shared_width = i % 2 ? 64 : 0;
        fixture_fit_tokens(fix, &spec);
        fixture_sweep(fix, spec);
    }
}

/* A kernel that limits the tokens is tried at its limit. */
static void thousands_of_tokens(fixture *fix) {
    const int64_t tokens[] = {1025, 4096, 9001, 70001, 30001};
    for (int64_t i = 0; i < COUNT_OF(tokens); i++) {
        test_case spec = fixture_case(fix);
        make_thin(fix, &spec);
        spec.tokens = tokens[i];
        spec.experts = (const int64_t[]){256, 60, 8, 3, 9}[i];
        spec.top_k = (const int64_t[]){8, 4, 2, 1, 9}[i];
        spec.routes = i % 2 ? ROUTES_SKEWED : ROUTES_RANDOM;
        spec.shared_width = i % 2 ? 0 : 64;
        fixture_fit_tokens(fix, &spec);
        fixture_sweep(fix, spec);
    }
}

/* A kernel may order its work by how much of the cache the routes' outputs take. */
static void outputs_that_fill_the_cache(fixture *fix) {
    const int64_t percents[] = {20, 30, 45, 70, 90, 200};
    for (int64_t i = 0; i < (fixture_is_on_gpu(fix) ? COUNT_OF(percents) : 1); i++) {
        test_case spec = fixture_case(fix);
        spec.hidden = i % 2 ? 1856 : 1800;
        spec.experts = 40;
        spec.top_k = i % 3 ? 8 : 11;
        const int64_t bytes = fixture_is_on_gpu(fix) ? fix->device->props->cache_bytes : 1 << 20;
        spec.tokens = bytes * percents[i] / 100 / (spec.top_k * spec.hidden * 2);
        spec.routes = i % 3 == 1 ? ROUTES_SOME_BAD : ROUTES_SKEWED;
        spec.shared_width = i < 4 ? 192 : 0;
        spec.in_place = i > 1;
        fixture_fit_tokens(fix, &spec);
        fixture_try(fix, spec);
    }
}

static void patterns_of_routes(fixture *fix) {
    const pattern first = fix->op == AW_OP_EXPERTS ? ROUTES_ONE_EXPERT : LOGITS_TIED;
    const pattern last =
        fix->op == AW_OP_EXPERTS ? ROUTES_ALL_BAD : (fix->op == AW_OP_MOE ? first : LOGITS_SPOILED);
    for (pattern routes = first; routes <= last; routes++) {
        for (int64_t i = 0; i < 5 && routes != ROUTES_LADDER; i++) {
            test_case spec = fixture_case(fix);
            spec.routes = routes;
            spec.tokens = (const int64_t[]){13, 1, 150, 12, 12}[i];
            spec.experts = (const int64_t[]){60, 9, 24, 4, 300}[i];
            spec.top_k = (const int64_t[]){8, 6, 3, 4, 35}[i];
            spec.ids_dtype = i % 2 ? AW_I32 : AW_I64;
            make_thin(fix, &spec);
            fixture_fit_tokens(fix, &spec);
            fixture_sweep(fix, spec);
        }
    }
}

/* Around the ids that a warp holds in registers and the routes that it chooses at once. */
static void a_sigmoid_router(fixture *fix) {
    static const struct {
        int64_t experts, top_k, tokens;
    } counts[] = {{8, 2, 1}, {256, 8, 5}, {60, 40, 3}, {600, 70, 1}, {24, 4, 70}};
    const pattern patterns[] = {ROUTES_RANDOM, LOGITS_TIED, LOGITS_MASKED, LOGITS_SPOILED};
    for (int64_t i = 0; i < 2 * COUNT_OF(counts) * (fix->op == AW_OP_ROUTE ? 4 : 1); i++) {
        test_case spec = fixture_case(fix);
        make_thin(fix, &spec);
        spec.router.score = AW_SIGMOID;
        spec.router.selection_bias = i % 2 ? AW_F32 : AW_DTYPE_NONE;
        spec.experts = counts[i / 2 % COUNT_OF(counts)].experts;
        spec.top_k = counts[i / 2 % COUNT_OF(counts)].top_k;
        spec.tokens = counts[i / 2 % COUNT_OF(counts)].tokens;
        spec.routes = patterns[i / 2 / COUNT_OF(counts)];
        spec.layouts[ROLE_SELECTION_BIAS] = i % 3 ? LAYOUT_DENSE : LAYOUT_SPREAD;
        spec.shared_width = i % 3 ? 64 : 0;
        fixture_fit_tokens(fix, &spec);
        fixture_try(fix, spec);
    }
}

static void gelu_experts(fixture *fix) {
    for (int64_t i = 0; i < 6; i++) {
        test_case spec = fixture_case(fix);
        spec.mlp.activation = i % 2 ? AW_GELU : AW_GELU_TANH;
        spec.tokens = i < 2 ? fix->tile.m + 9 : 3;
        spec.width = i < 4 ? 128 : 70;
        spec.shared_width = 64;
        spec.scale_log2 = (int)(i % 3);
        fixture_fit_tokens(fix, &spec);
        fixture_try(fix, spec);
    }
}

static void every_type(fixture *fix) {
    const aw_dtype maps[] = {AW_DTYPE_NONE, AW_I32, AW_I64};
    const bool routing = fix->op == AW_OP_ROUTE;
    for (int64_t i = 0; i < COUNT_OF(float_types) * 2 * 3 * (routing ? 1 : 3); i++) {
        test_case spec = fixture_case(fix);
        spec.dtype = float_types[i % 3];
        spec.ids_dtype = i / 3 % 2 ? AW_I64 : AW_I32;
        spec.weights_dtype = float_types[i / 6 % 3];
        spec.map_dtype = maps[i / 18];
        spec.absent_experts = i % 2 ? 5 : 0;
        spec.top_k = 3;
        if (routing || spec.weights_dtype == AW_F32 || spec.weights_dtype == spec.dtype) {
            fixture_sweep(fix, spec);
        }
    }
}

/* One device of many holds few of the experts, and most tokens have no route to it. */
static void a_shard_of_the_experts(fixture *fix) {
    for (int64_t i = 0; i < 4; i++) {
        test_case spec = fixture_case(fix);
        spec.map_dtype = i % 2 ? AW_I64 : AW_I32;
        spec.experts = (const int64_t[]){32, 1, 3, 8}[i];
        spec.absent_experts = (const int64_t[]){224, 7, 1200, 8}[i];
        spec.top_k = 8;
        spec.tokens = i == 1 ? 1 : 90;
        spec.routes = i == 3 ? ROUTES_SOME_BAD : ROUTES_RANDOM;
        spec.shared_width = i % 2 ? 0 : 64;
        fixture_fit_tokens(fix, &spec);
        fixture_sweep(fix, spec);
    }
}

static bool can_have_layout(const test_case *spec, role which, layout arrangement) {
    const int rank = case_tensor(spec, which).rank;
    if (rank > 0 && arrangement == LAYOUT_BROADCAST) {
        /* Broadcasting one of the two would pair a valid id with a bad id's NaN weight. */
        const bool paired =
            (which == ROLE_IDS || which == ROLE_WEIGHTS) && spec->routes == ROUTES_SOME_BAD;
        return !paired && !case_is_output(spec, which);
    }
    return rank > 0 && (arrangement != LAYOUT_INTERLEAVED || rank == 3);
}

/* Each tensor alone in each layout, since a kernel may take it for some tensors only; then all. */
static void every_layout(fixture *fix) {
    for (layout arrangement = LAYOUT_PADDED; arrangement <= LAYOUT_BROADCAST; arrangement++) {
        for (role changed = 0; changed <= PLAIN_ROLE_COUNT; changed++) {
            test_case spec = fixture_case(fix);
            spec.shared_width = 64;
            spec.shared_gate = true;
            spec.absent_experts = 1;
            spec.map_dtype = fix->op != AW_OP_ROUTE && changed == ROLE_EXPERT_MAP ? AW_I32 : 0;
            bool differs = false;
            for (role each = 0; each < ROLE_COUNT; each++) {
                if ((changed == each || changed == PLAIN_ROLE_COUNT) &&
                    can_have_layout(&spec, each, arrangement)) {
                    spec.layouts[each] = arrangement;
                    differs = true;
                }
            }
            if (differs) {
                fixture_sweep(fix, spec);
            }
        }
    }
}

static void y_in_place(fixture *fix) {
    for (int64_t i = 0; i < 6; i++) {
        test_case spec = fixture_case(fix);
        spec.in_place = true;
        spec.tokens = (const int64_t[]){1, 6, 3 * (int64_t)fix->tile.m + 5}[i % 3];
        spec.hidden = i < 3 ? 576 : 128;
        spec.top_k = i < 3 ? 3 : 1;
        spec.shared_width = i % 2 ? 0 : 192;
        spec.layouts[ROLE_X] = i == 4 ? LAYOUT_TRANSPOSED : (i % 2 ? LAYOUT_PADDED : LAYOUT_DENSE);
        fixture_fit_tokens(fix, &spec);
        fixture_sweep(fix, spec);
    }
}

static void options_of_the_block(fixture *fix) {
    for (int64_t i = 0; i < 32; i++) {
        test_case spec = fixture_case(fix);
        spec.width = 128;
        spec.shared_width = (const int64_t[]){0, 64, 128, 448}[i % 4];
        spec.shared_gate = i & 4;
        spec.ids_dtype = i & 8 ? AW_DTYPE_NONE : AW_I64;
        spec.weights_dtype = i & 16 ? AW_DTYPE_NONE : spec.dtype;
        fixture_sweep(fix, spec);
    }
}

/* Small inputs make fp16's activations subnormal. Large ones overflow a careless exp. */
static void small_and_large_inputs(fixture *fix) {
    const int scales[] = {-7, 5, -11, fix->op == AW_OP_ROUTE ? 12 : 3};
    for (int64_t i = 0; i < COUNT_OF(scales) * fix->dtype_count; i++) {
        test_case spec = fixture_case(fix);
        spec.scale_log2 = scales[i / fix->dtype_count];
        spec.experts = 8;
        spec.tokens = 9;
        spec.shared_width = 64;
        fixture_sweep(fix, spec);
    }
}

/* From 1 to limit, small values being as likely as large ones in ratio. */
static int64_t random_size(fixture *fix, int64_t limit) {
    return 1 + random_below(&fix->random, aw_max(limit >> random_below(&fix->random, 5), 1));
}

static test_case random_case(fixture *fix) {
    static const int64_t steps[] = {1, 8, 8, 64};
    static const int64_t patterns[] = {ROUTES_RANDOM, ROUTES_RANDOM,   ROUTES_SAME,
                                       ROUTES_SKEWED, ROUTES_SOME_BAD, LOGITS_TIED};
    test_case spec = fixture_case(fix);
    const int64_t step = pick(fix, steps, COUNT_OF(steps));
    spec.hidden = aw_round_up(random_size(fix, 600), step);
    spec.width = aw_round_up(random_size(fix, 300), step);
    spec.shared_width = one_in(fix, 3) ? 0 : aw_round_up(random_size(fix, 400), step);
    spec.experts = random_size(fix, fix->op == AW_OP_ROUTE ? 700 : 40);
    spec.top_k = aw_min(random_size(fix, 24), spec.experts);
    spec.tokens = random_size(fix, (fixture_is_on_gpu(fix) ? 800 : 200) / spec.top_k);
    spec.routes = (pattern)pick(fix, patterns, COUNT_OF(patterns));
    spec.ids_dtype = one_in(fix, 2) ? AW_I64 : AW_I32;
    spec.weights_dtype = one_in(fix, 2) ? spec.dtype : AW_F32;
    if (fix->op != AW_OP_ROUTE) {
        spec.map_dtype = one_in(fix, 4) ? AW_I32 : AW_DTYPE_NONE;
        spec.absent_experts = random_size(fix, 16);
        spec.in_place = one_in(fix, 5);
    }
    const int64_t layouts = step == 1 ? LAYOUT_BROADCAST + 1 : LAYOUT_INTERLEAVED + 1;
    for (role each = 0; each < PLAIN_ROLE_COUNT; each++) {
        const layout arrangement = (layout)random_below(&fix->random, layouts);
        if (one_in(fix, 2) && can_have_layout(&spec, each, arrangement)) {
            spec.layouts[each] = arrangement;
        }
    }
    return spec;
}

static void random_shapes(fixture *fix) {
    for (int i = 0; i < 30; i++) {
        test_case spec = random_case(fix);
        fixture_fit_tokens(fix, &spec);
        fixture_sweep(fix, spec);
    }
}

static const fixture_test tests[] = {
    FIXTURE_TEST(every_small_batch, MOE_OPS),
    FIXTURE_TEST(rows_around_the_tile, MOE_OPS),
    FIXTURE_TEST(every_count_of_rows, AW_OP_EXPERTS),
    FIXTURE_TEST(hidden_around_the_tile, EXPERT_OPS),
    FIXTURE_TEST(width_around_the_tile, EXPERT_OPS),
    FIXTURE_TEST(shared_width_around_the_tile, AW_OP_MOE),
    FIXTURE_TEST(every_size_ragged_at_once, EXPERT_OPS),
    FIXTURE_TEST(sums_that_wrap_the_pipeline, EXPERT_OPS),
    FIXTURE_TEST(several_tiles_for_each_block, EXPERT_OPS),
    FIXTURE_TEST(real_widths, EXPERT_OPS),
    FIXTURE_TEST(counts_of_experts_and_routes, MOE_OPS),
    FIXTURE_TEST(thousands_of_tokens, MOE_OPS),
    FIXTURE_TEST(outputs_that_fill_the_cache, EXPERT_OPS),
    FIXTURE_TEST(patterns_of_routes, MOE_OPS),
    FIXTURE_TEST(every_type, MOE_OPS),
    FIXTURE_TEST(a_shard_of_the_experts, EXPERT_OPS),
    FIXTURE_TEST(every_layout, MOE_OPS),
    FIXTURE_TEST(y_in_place, EXPERT_OPS),
    FIXTURE_TEST(options_of_the_block, AW_OP_MOE),
    FIXTURE_TEST(small_and_large_inputs, MOE_OPS),
    FIXTURE_TEST(random_shapes, MOE_OPS),
    QUANTISED_SUITE(EXPERT_OPS),
    QUANTISED_TEST(every_small_batch, EXPERT_OPS, IN_EVERY_FORMAT),
    QUANTISED_TEST(rows_around_the_tile, EXPERT_OPS, IN_SOME_FORMAT),
    QUANTISED_TEST(every_count_of_rows, AW_OP_EXPERTS, IN_EVERY_FORMAT),
    QUANTISED_TEST(sums_that_wrap_the_pipeline, EXPERT_OPS, IN_SOME_FORMAT),
    QUANTISED_TEST(several_tiles_for_each_block, EXPERT_OPS, IN_SOME_FORMAT),
    QUANTISED_TEST(patterns_of_routes, AW_OP_EXPERTS, IN_SOME_FORMAT),
    QUANTISED_TEST(a_shard_of_the_experts, EXPERT_OPS, IN_SOME_FORMAT),
    QUANTISED_TEST(y_in_place, EXPERT_OPS, IN_SOME_FORMAT),
    QUANTISED_TEST(options_of_the_block, AW_OP_MOE, IN_SOME_FORMAT),
    QUANTISED_TEST(small_and_large_inputs, EXPERT_OPS, IN_SOME_FORMAT),
    QUANTISED_TEST(random_shapes, EXPERT_OPS, IN_SOME_FORMAT),
    QUANTISED_TEST(every_layout, AW_OP_MOE, IN_FP8),
    FIXTURE_TEST(a_sigmoid_router, AW_OP_ROUTE | AW_OP_MOE),
    FIXTURE_TEST(gelu_experts, EXPERT_OPS),
    QUANTISED_TEST(gelu_experts, AW_OP_MOE, IN_SOME_FORMAT),
    OPTION_SUITE,
    FP8_SUITE(EXPERT_OPS),
    FP8_ACTIVATIONS_TEST(from_one_row_to_several_tiles, EXPERT_OPS),
};

const trial_suite moe_suite = {tests, COUNT_OF(tests)};
