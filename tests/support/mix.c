#include "mix.h"

#include "check/cases/stop.h"
#include "check/suites/fixture.h"

#include "dispatch/moe_plan.h"
#include "dispatch/product_plan.h"

#include <math.h>

enum { DRAWS = 40000 };

/* Of copying, in elements. Among cases that are this quick the first stays, whatever its size. */
static const double slight_burden = 100000;
static const double most_burden = 4000000;

static int64_t draw_count(random_state *random, int64_t most) {
    return llround(pow((double)most, (double)random_below(random, 1025) / 1024));
}

static int64_t draw_width(random_state *random, int64_t most, int64_t step) {
    return aw_round_up(draw_count(random, most), step);
}

static void draw_product(random_state *random, call_kind kind, int64_t step, test_case *spec) {
    product_spec *p = &spec->product;
    p->fractions = true;
    p->features = draw_width(random, 8192, step);
    p->depth = draw_width(random, 8192, step);
    if (kind == KIND_BATCHED || kind == KIND_GROUPED) {
        p->batch = 1 + draw_count(random, 32);
    }
    if (kind == KIND_GROUPED) {
        return;
    }
    p->beta = random_below(random, 4) ? 0 : 0.5F;
    if (kind == KIND_LINEAR) {
        p->bias = (bias_kind)random_below(random, 3);
        p->activation = random_below(random, 2) ? AW_IDENTITY : AW_SILU;
        return;
    }
    spec->constant_weights = false;
    p->forms[ROLE_W] = random_below(random, 2) ? 0 : FORM_TRANSPOSED;
    p->call = kind == KIND_GEMV ? CALL_GEMV : CALL_GEMM;
    spec->tokens = kind == KIND_GEMV ? 1 : spec->tokens;
}

static void draw_block(random_state *random, int64_t step, test_case *spec) {
    spec->experts = 1 + draw_count(random, 255);
    spec->top_k = draw_count(random, aw_min(spec->experts, 8));
    spec->hidden = draw_width(random, 2048, step);
    spec->width = draw_width(random, 512, step);
    spec->shared_width = random_below(random, 4) ? spec->width : 0;
    spec->shared_gate = random_below(random, 2);
    spec->routes = random_below(random, 4) ? ROUTES_RANDOM : ROUTES_SKEWED;
}

static test_case draw_case(random_state *random, call_kind kind) {
    static const aw_op ops[KIND_COUNT] = {AW_OP_DENSE,   AW_OP_DENSE, AW_OP_DENSE,   AW_OP_DENSE,
                                          AW_OP_GROUPED, AW_OP_ROUTE, AW_OP_EXPERTS, AW_OP_MOE};
    /* Odd sizes leave the portable kernels a share. */
    static const int64_t steps[] = {1, 8, 64, 128};
    test_case spec = case_plain(ops[kind], (aw_dtype)(AW_F32 + random_below(random, 3)));
    const int64_t step = steps[random_below(random, COUNT_OF(steps))];
    spec.seed = random_bits(random);
    spec.tokens = draw_count(random, 4096);
    spec.constant_weights = random_below(random, 2);
    if (case_is_product(&spec)) {
        draw_product(random, kind, step, &spec);
    } else {
        draw_block(random, step, &spec);
    }
    if (kind < KIND_LINEAR || kind == KIND_ROUTE || spec.dtype == AW_F32 ||
        random_below(random, 3) == 0) {
        return spec;
    }
    /* FP8 activations have kernels of their own, which take only whole blocks. */
    spec.fp8 = (fp8_spec){.allowed = step == 128 && spec.seed % 2,
                          .scaling = (aw_fp8_scaling)(spec.seed % 3)};
    if (spec.fp8.allowed && kind == KIND_LINEAR) { /* they win only on large, bare layers */
        spec.tokens = 64 + random_below(random, 512);
        spec.product.depth = spec.seed % 4 == 1 ? 4096 : spec.product.depth;
        spec.product.beta = 0;
        spec.product.bias = BIAS_NONE;
        spec.product.activation = AW_IDENTITY;
    }
    const aw_dtype drawn = quantised_formats[random_below(random, QUANTISED_FORMATS)];
    const aw_dtype format = spec.fp8.allowed ? AW_F8_E4M3 : drawn;
    case_set_formats(&spec, format, random_below(random, 2) ? format : AW_DTYPE_NONE);
    return quantised_valid_case(spec, step);
}

/* Outputs are copied for every call, and inputs made once. */
static double burden_of(const test_case *spec) {
    double burden = 0;
    for (role which = 0; which < ROLE_COUNT; which++) {
        const aw_tensor tensor = case_tensor(spec, which);
        double elements = tensor.rank > 0;
        for (int i = 0; i < tensor.rank; i++) {
            elements *= (double)tensor.shape[i];
        }
        burden += case_is_output(spec, which) ? elements : elements / 32;
    }
    return burden;
}

static double work_of(const test_case *spec, aw_tile tile) {
    return spec->op == AW_OP_ROUTE ? 256 * (double)(spec->tokens * spec->experts)
                                   : fixture_work(&(fixture){.tile = tile}, spec);
}

static const aw_kernel *choice_for(const aw_context *context, const test_case *spec) {
    const aw_problem problem = trial_problem(spec);
    aw_plan plan;
    OK_OR_STOP(
        (case_is_product(spec) ? aw_plan_product : aw_plan_moe)(context, &problem, false, &plan));
    return plan.kernel;
}

static bool are_alike(const mixed_case *a, const mixed_case *b) {
    const aw_dtype first = a->spec.quantised.first;
    const aw_dtype second = b->spec.quantised.first;
    return a->kernel == b->kernel && a->kind == b->kind && a->spec.dtype == b->spec.dtype &&
           (first == second || (AW_IS_INT4(first) && AW_IS_INT4(second)));
}

int mix_cases(const aw_context *context, double most_work, mixed_case cases[MOST_MIXED_CASES]) {
    random_state random = {1};
    int count = 0;
    for (int draw = 0; draw < DRAWS && count < MOST_MIXED_CASES; draw++) {
        const call_kind kind = (call_kind)(draw % KIND_COUNT);
        mixed_case next = {draw_case(&random, kind), kind, NULL};
        if (work_of(&next.spec, (aw_tile){.m = 16}) > most_work ||
            burden_of(&next.spec) > most_burden) {
            continue;
        }
        next.kernel = choice_for(context, &next.spec);
        if (context->props.kind == AW_DEVICE_GPU &&
            work_of(&next.spec, next.kernel->tile) > most_work) {
            continue;
        }
        int place = 0;
        while (place < count && !are_alike(&cases[place], &next)) {
            place++;
        }
        if (place == count) {
            cases[count++] = next;
        } else if (burden_of(&cases[place].spec) > fmax(slight_burden, burden_of(&next.spec))) {
            cases[place] = next;
        }
    }
    return count;
}
