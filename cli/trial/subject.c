#include "subject.h"

#include "stop.h"

#include "context.h"

static const aw_dtype float_types[] = {AW_BF16, AW_F16, AW_F32};

test_case subject_case(subject *self) {
    test_case spec = self->plainest[self->cases_made++ % self->dtype_count];
    const uint64_t bits = random_bits(&self->random);
    spec.constant_weights = bits & 1;
    spec.renormalize = bits & 2;
    spec.shared_gate = bits & 4;
    spec.workspace_offset = bits & 8 ? 0 : (int64_t)(bits >> 8 & 0xFF);
    spec.unguarded = self->quick || (!subject_is_on_gpu(self) && !(bits & 48));
    return spec;
}

bool subject_accepts(const subject *self, const test_case *spec) {
    if (spec->op == AW_OP_ROUTE) { /* it has no query of its own */
        const aw_problem problem = trial_problem(spec);
        return !self->kernel || !(self->kernel->ops & AW_OP_ROUTE) || spec->tokens == 0 ||
               spec->top_k == 0 || !aw_refusal_of(self->kernel, self->device->facts, &problem);
    }
    int64_t bytes = 0;
    const aw_status status = trial_plan(self->device, spec, &bytes);
    /* Only a forced row may refuse a valid call. */
    if (status != AW_OK && (status != AW_UNSUPPORTED || !self->kernel)) {
        char line[CASE_LINE_BYTES];
        trial_stop("%s: %s: %s", self->name, case_describe(spec, line), aw_last_error());
    }
    return status == AW_OK;
}

void subject_fit_tokens(const subject *self, test_case *spec) {
    if (subject_accepts(self, spec)) {
        return;
    }
    int64_t accepted = 1;
    int64_t refused = spec->tokens;
    while (refused - accepted > 1) {
        spec->tokens = (accepted + refused) / 2;
        *(subject_accepts(self, spec) ? &accepted : &refused) = spec->tokens;
    }
    spec->tokens = accepted;
}

/* A row without tiles spends a warp's reduction on every sum, and one
 * with tiles pads its rows. Every weight must be made, used or not. */
static double work_of_product(const subject *self, int64_t rows, int64_t matrices, int64_t features,
                              int64_t depth) {
    const bool tiled = self->tile.tokens >= 16;
    const int64_t padding = self->tile.tokens > 64 ? 64 : (tiled ? 16 : 0);
    const double sums = (double)(rows + padding * matrices) * (double)features;
    const double weights = (double)matrices * (double)features * (double)depth;
    return sums * (double)(depth + (tiled ? 64 : 4096)) + weights;
}

double subject_work(const subject *self, const test_case *spec) {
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
    return work;
}

void subject_try(subject *self, test_case spec) { self->take(self, spec, false); }
void subject_sweep(subject *self, test_case spec) { self->take(self, spec, true); }

/* A product's row may be made for one arrangement of its operands, or for one range of sizes. */
static bool find_plainest(const subject *self, aw_dtype dtype, test_case *spec) {
    static const int64_t sizes[][2] = {{1, 128}, {32, 128}, {256, 1024}}; /* tokens; N and K */
    *spec = case_plain(self->op, dtype);
    for (int i = 0; i < (case_is_product(spec) ? 8 * COUNT_OF(sizes) : 1); i++) {
        spec->product.features = spec->product.depth = sizes[i % COUNT_OF(sizes)][1];
        spec->product.forms[ROLE_W] = i / COUNT_OF(sizes) & 1 ? FORM_TRANSPOSED : 0;
        spec->product.forms[ROLE_X] = i / COUNT_OF(sizes) & 2 ? FORM_TRANSPOSED : 0;
        spec->product.forms[ROLE_Y] = i / COUNT_OF(sizes) & 4 ? FORM_TRANSPOSED : 0;
        test_case least = *spec;
        least.tokens = sizes[i % COUNT_OF(sizes)][0];
        if (subject_accepts(self, &least)) {
            if (case_is_product(spec) && !subject_accepts(self, spec)) {
                *spec = least;
            }
            return true;
        }
    }
    return false;
}

static void find_dtypes(subject *self) {
    self->dtype_count = 0;
    for (int i = 0; i < COUNT_OF(float_types); i++) {
        if (find_plainest(self, float_types[i], &self->plainest[self->dtype_count])) {
            self->dtypes[self->dtype_count++] = float_types[i];
        }
    }
}

bool subject_begin(subject *self, aw_op op, uint64_t test_number) {
    self->op = op;
    self->next_seed = test_number * 100000 + op * UINT64_C(10000);
    self->random = (random_state){~self->next_seed};
    self->cases_made = 0;
    self->cases_accepted = 0;
    find_dtypes(self);
    return self->dtype_count > 0;
}

bool subject_takes_a_plain_case(const aw_kernel *kernel, const aw_facts *facts) {
    aw_context planner = {.facts = *facts, .forced = kernel};
    test_device device = {.context = &planner, .facts = facts};
    subject row = {.name = kernel->name, .kernel = kernel, .device = &device};
    for (unsigned op = AW_OP_ROUTE; op <= AW_OP_GROUPED && row.dtype_count == 0; op *= 2) {
        row.op = (aw_op)op;
        if (kernel->ops & op) {
            find_dtypes(&row);
        }
    }
    return row.dtype_count > 0;
}
