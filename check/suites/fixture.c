#include "fixture.h"

#include "check/cases/stop.h"

#include "context.h"

static const aw_dtype float_types[] = {AW_BF16, AW_F16, AW_F32};

static aw_dtype random_format(fixture *self) {
    return self->formats[random_below(&self->random, self->format_count)];
}

static void quantise(fixture *self, test_case *spec) {
    static const layout layouts[] = {LAYOUT_PADDED,     LAYOUT_TRANSPOSED, LAYOUT_SPREAD,
                                     LAYOUT_ODD_STRIDE, LAYOUT_MISALIGNED, LAYOUT_INTERLEAVED};
    random_state *random = &self->random;
    quantised_spec *q = &spec->quantised;
    const aw_dtype format = self->format ? self->format : random_format(self);
    case_set_formats(spec, format, random_below(random, 2) ? format : AW_DTYPE_NONE);
    if (self->allows_fp8) {
        spec->fp8 = (fp8_spec){.allowed = true,
                               .scaling = (aw_fp8_scaling)random_below(random, AW_STATIC + 1)};
    } else if (!case_is_product(spec) && random_below(random, 5) == 0) {
        aw_dtype *const each[] = {&q->first, &q->down, &q->shared_first, &q->shared_down};
        const int64_t kept = random_below(random, spec->op == AW_OP_MOE ? 4 : 2);
        for (int i = 0; i < COUNT_OF(each); i++) {
            const aw_dtype other = random_below(random, 4) ? random_format(self) : AW_DTYPE_NONE;
            *each[i] = i == kept ? format : other;
        }
    }
    const bool fp4 = AW_IS_FP4(q->first) || AW_IS_FP4(q->down) || AW_IS_FP4(q->shared_first) ||
                     AW_IS_FP4(q->shared_down);
    if (fp4 && !fixture_accepts(self, spec)) { /* Hopper's kernels want bf16 */
        spec->dtype = AW_BF16;
    }
    q->scale_dtype = float_types[random_below(random, COUNT_OF(float_types))];
    q->scaled_apart = random_below(random, 2);
    for (role each = ROLE_GATE_UP_SCALES; each <= ROLE_W_SCALES; each++) {
        const int64_t index = random_below(random, 2 * COUNT_OF(layouts));
        spec->layouts[each] = index < COUNT_OF(layouts) ? layouts[index] : LAYOUT_DENSE;
    }
}

test_case fixture_case(fixture *self) {
    test_case spec = self->plainest[self->cases_made++ % self->dtype_count];
    const uint64_t bits = random_bits(&self->random);
    spec.constant_weights = bits & 1;
    spec.product.zero_rest = spec.op == AW_OP_GROUPED && (bits & 2);
    spec.renormalize = bits & 2;
    spec.shared_gate = bits & 4;
    spec.workspace_offset = bits & 8 ? 0 : (int64_t)(bits >> 8 & 0xFF);
    spec.unguarded = self->quick || (!fixture_is_on_gpu(self) && !(bits & 48));
    if (self->format_count > 0) {
        quantise(self, &spec);
    }
    return spec;
}

static bool accepts_as_it_is(const fixture *self, const test_case *spec) {
    if (spec->op == AW_OP_ROUTE) { /* it has no query of its own */
        const aw_problem problem = trial_problem(spec);
        return !self->kernel || !(self->kernel->ops & AW_OP_ROUTE) || spec->tokens == 0 ||
               spec->top_k == 0 || !aw_refusal_of(self->kernel, self->device->props, &problem);
    }
    int64_t bytes = 0;
    const aw_status status = trial_plan(self->device, spec, &bytes);
    /* Only a forced kernel may refuse a valid call. */
    if (status != AW_OK && (status != AW_UNSUPPORTED || !self->kernel)) {
        char line[CASE_LINE_BYTES];
        trial_stop("%s: %s: %s", self->name, case_describe(spec, line), aw_last_error());
    }
    return status == AW_OK;
}

/* Gives up a mixture of formats from level 1 on, and odd scales from level 3 on. */
static test_case simplified(test_case spec, int level) {
    quantised_spec *q = &spec.quantised;
    const aw_dtype formats[] = {q->first, q->down, q->shared_first, q->shared_down};
    for (int i = COUNT_OF(formats) - 1; level > 0 && i >= 0; i--) {
        if (formats[i] != AW_DTYPE_NONE) {
            case_set_formats(&spec, formats[i], level % 2 ? formats[i] : AW_DTYPE_NONE);
        }
    }
    for (role each = ROLE_GATE_UP_SCALES; level >= 3 && each <= ROLE_W_SCALES; each++) {
        spec.layouts[each] = LAYOUT_DENSE;
        q->scale_dtype = AW_F32;
    }
    return spec;
}

/* Whether the kernel takes the case. A quantised one is first moved to the nearest that it does. */
static bool settle(const fixture *self, test_case *spec) {
    if (!case_is_quantised(spec)) {
        return accepts_as_it_is(self, spec);
    }
    for (int level = 0; level <= 4; level++) {
        for (int64_t step = 1; step <= 256; step *= step == 1 ? 8 : 2) {
            const test_case moved = quantised_valid_case(simplified(*spec, level), step);
            if (accepts_as_it_is(self, &moved)) {
                *spec = moved;
                return true;
            }
        }
    }
    return false;
}

bool fixture_accepts(const fixture *self, const test_case *spec) {
    test_case moved = *spec;
    return settle(self, &moved);
}

void fixture_fit_tokens(const fixture *self, test_case *spec) {
    if (settle(self, spec)) {
        return;
    }
    int64_t accepted = 1;
    int64_t refused = spec->tokens;
    while (refused - accepted > 1) {
        spec->tokens = (accepted + refused) / 2;
        *(fixture_accepts(self, spec) ? &accepted : &refused) = spec->tokens;
    }
    spec->tokens = accepted;
    settle(self, spec);
}

/* A kernel without tiles spends a warp's reduction on every sum, and one
 * with tiles pads its rows. Every weight must be made, used or not. */
static double work_of_product(const fixture *self, int64_t rows, int64_t matrices, int64_t features,
                              int64_t depth) {
    const bool tiled = self->tile.m >= 16;
    const int64_t padding = self->tile.m > 64 ? 64 : (tiled ? 16 : 0);
    const double sums = (double)(rows + padding * matrices) * (double)features;
    const double weights = (double)matrices * (double)features * (double)depth;
    return sums * (double)(depth + (tiled ? 64 : 4096)) + weights;
}

static double work_of_call(const fixture *self, const test_case *spec) {
    const int64_t routes = spec->tokens * spec->top_k;
    double work = 0;
    if (case_is_product(spec)) {
        const product_spec *p = &spec->product;
        const int64_t rows = spec->tokens * (spec->op == AW_OP_DENSE ? p->batch : 1);
        work = work_of_product(self, rows, p->batch, p->features, p->depth);
    } else if (spec->op != AW_OP_ROUTE) {
        work = work_of_product(self, routes, spec->experts, 2 * spec->width, spec->hidden) +
               work_of_product(self, routes, spec->experts, spec->hidden, spec->width) +
               3 * work_of_product(self, spec->tokens, 1, spec->shared_width, spec->hidden);
    }
    /* Each token of a norm takes a block, which has to start and to add its warps' sums. */
    return work +
           (spec->norm.present ? 16 * (double)spec->tokens * (double)(spec->hidden + 512) : 0);
}

double fixture_work(const fixture *self, const test_case *spec) {
    if (spec->parts == 0) {
        return work_of_call(self, spec);
    }
    /* The parts' sizes rise by a ratio, so they add up to a few batches. */
    test_case lone = *spec;
    lone.tokens = 1;
    return 4 * work_of_call(self, spec) + (double)spec->parts * work_of_call(self, &lone);
}

static void hand_over(fixture *self, test_case spec, bool of_sweep) {
    if (case_is_quantised(&spec)) {
        settle(self, &spec);
    }
    self->take(self, spec, of_sweep);
}

void fixture_try(fixture *self, test_case spec) { hand_over(self, spec, false); }
void fixture_sweep(fixture *self, test_case spec) { hand_over(self, spec, true); }

/* A product's kernel may be made for one arrangement of its operands, or for one range of sizes. */
static bool find_plainest(const fixture *self, aw_dtype dtype, aw_dtype format, test_case *spec) {
    static const int64_t sizes[][2] = {{1, 128}, {32, 128}, {256, 1024}}; /* tokens; N and K */
    *spec = case_plain(self->op, dtype);
    case_set_formats(spec, format, AW_DTYPE_NONE);
    spec->fp8.allowed = fixture_rounds_to_fp8(self);
    for (int i = 0; i < (case_is_product(spec) ? 8 * COUNT_OF(sizes) : 1); i++) {
        spec->product.features = spec->product.depth = sizes[i % COUNT_OF(sizes)][1];
        spec->product.forms[ROLE_W] = i / COUNT_OF(sizes) & 1 ? FORM_TRANSPOSED : 0;
        spec->product.forms[ROLE_X] = i / COUNT_OF(sizes) & 2 ? FORM_TRANSPOSED : 0;
        spec->product.forms[ROLE_Y] = i / COUNT_OF(sizes) & 4 ? FORM_TRANSPOSED : 0;
        test_case least = *spec;
        least.tokens = sizes[i % COUNT_OF(sizes)][0];
        if (fixture_accepts(self, &least)) {
            if (case_is_product(spec) && !fixture_accepts(self, spec)) {
                *spec = least;
            }
            return true;
        }
    }
    return false;
}

static bool find_dtypes(fixture *self, aw_dtype format) {
    self->dtype_count = 0;
    for (int i = 0; i < COUNT_OF(float_types); i++) {
        if ((format == AW_DTYPE_NONE || float_types[i] != AW_F32) &&
            find_plainest(self, float_types[i], format, &self->plainest[self->dtype_count])) {
            self->dtypes[self->dtype_count++] = float_types[i];
        }
    }
    return self->dtype_count > 0;
}

static bool has_loader(const fixture *self) {
    bool found = false;
    for (int i = 0; i < aw_kernel_count(); i++) {
        const aw_kernel *each = self->kernel ? self->kernel : aw_kernel_at(i);
        found = found || (each->caps.formats && (each->ops & self->op & WEIGHT_OPS) &&
                          each->device == self->device->props->kind);
    }
    return found;
}

static bool find_formats(fixture *self) {
    self->format_count = 0;
    for (int i = 0; i < QUANTISED_FORMATS && has_loader(self); i++) {
        if (find_dtypes(self, quantised_formats[i])) {
            self->formats[self->format_count++] = quantised_formats[i];
        }
    }
    return self->format_count > 0 && find_dtypes(self, self->formats[0]);
}

static bool keep_only_fp8(fixture *self) {
    int64_t kept = 0;
    for (int64_t i = 0; i < self->format_count; i++) {
        if (aw_is_fp8(self->formats[i])) {
            self->formats[kept++] = self->formats[i];
        }
    }
    self->format_count = kept;
    return kept > 0;
}

static bool takes_a_plain_case(fixture *self) {
    return find_formats(self) || find_dtypes(self, AW_DTYPE_NONE);
}

bool fixture_run(fixture *self, const fixture_test *test, aw_op op, uint64_t test_number) {
    self->op = op;
    self->next_seed = test_number * 100000 + op * UINT64_C(10000);
    self->random = (random_state){~self->next_seed};
    self->cases_made = 0;
    self->cases_accepted = 0;
    self->format_count = 0;
    self->allows_fp8 = test->weights == WITH_FP8_ACTIVATIONS || fixture_rounds_to_fp8(self);
    if (!(test->weights == IN_TYPE_OF_X ? find_dtypes(self, AW_DTYPE_NONE) : find_formats(self))) {
        return takes_a_plain_case(self);
    }
    if (test->weights == WITH_FP8_ACTIVATIONS && !keep_only_fp8(self)) {
        return true;
    }
    const int64_t count = test->weights == IN_EVERY_FORMAT ? self->format_count : 1;
    /* A quick run gives a test every second format, and its neighbour the others. */
    const int64_t step = self->quick && count > 1 ? 2 : 1;
    for (int64_t i = (int64_t)(test_number + (op == AW_OP_MOE)) % step; i < count; i += step) {
        self->format = test->weights >= IN_EVERY_FORMAT ? self->formats[i] : AW_DTYPE_NONE;
        if (test->weights != IN_FP8 || aw_is_fp8(self->format)) {
            test->run(self);
        }
    }
    return true;
}

bool fixture_takes_a_plain_case(const aw_kernel *kernel, const aw_device_props *props) {
    aw_context planner = {.props = *props, .forced = kernel};
    test_device device = {.context = &planner, .props = props};
    fixture fix = {.name = kernel->name, .kernel = kernel, .device = &device};
    for (unsigned op = AW_OP_ROUTE; op <= AW_OP_GROUPED; op *= 2) {
        fix.op = (aw_op)op;
        if ((kernel->ops & op) && takes_a_plain_case(&fix)) {
            return true;
        }
    }
    return false;
}
