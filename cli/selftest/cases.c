#include "cases.h"

#include "check/cases/stop.h"
#include "check/suites/invariance_suite.h"
#include "check/suites/suites.h"
#include "checkpoint/presets.h"

#include "context.h"
#include "core/elements.h"
#include "core/sizes.h"

#include <stdio.h>

enum { PREFILL_TOKENS = 2048, SAMPLED_TOKENS = 16 };

/* A suite's tests are numbered from here, so that no two cases of a kernel have one seed. */
enum { FIRST_NORM_TEST = 70, FIRST_INVARIANCE_TEST = 80, FIRST_OWN_TEST = 90 };

static const preset *const model = &presets[0];

static void try_fitted(fixture *tested, test_case spec) {
    fixture_fit_tokens(tested, &spec);
    fixture_try(tested, spec);
}

/* The vocabulary's width at a depth that even a slow device has time for. */
static void wide_outputs(fixture *tested) {
    for (int64_t i = 0; i < 2 * tested->dtype_count; i++) {
        test_case spec = fixture_case(tested);
        spec.tokens = i < tested->dtype_count ? 1 : 3;
        spec.product.batch = tested->op == AW_OP_GROUPED ? 2 : 1;
        spec.product.features = model->dense.vocabulary;
        spec.product.depth = 64;
        fixture_try(tested, spec);
    }
}

/* Decode and prefill in turn, in one type after another. */
static test_case model_case(const fixture *tested, int64_t index) {
    test_case spec = tested->plainest[index / 2 % tested->dtype_count];
    spec.tokens = index % 2 ? PREFILL_TOKENS : 1;
    spec.constant_weights = true;
    spec.fp8.scaling = (aw_fp8_scaling)(index / 2 % (AW_STATIC + 1));
    return spec;
}

static void model_blocks(fixture *tested) {
    /* The block holds the routed experts, and their weights take seconds to make. */
    if (tested->op == AW_OP_EXPERTS && (tested->kernel->ops & AW_OP_MOE)) {
        return;
    }
    for (int64_t i = 0; i < 2 * tested->dtype_count; i++) {
        test_case spec = model_case(tested, i);
        spec.hidden = model->shape.hidden;
        spec.width = model->shape.width;
        spec.experts = model->shape.experts;
        spec.top_k = model->shape.top_k;
        spec.shared_width = model->shape.shared_width;
        spec.shared_gate = true;
        case_set_formats(&spec, spec.quantised.first, spec.quantised.first);
        spec.renormalize = model->shape.renormalize;
        try_fitted(tested, spec);
    }
}

/* The experts' two products. */
static void model_groups(fixture *tested) {
    const block_shape *shape = &model->shape;
    for (int64_t i = 0; i < 4 * tested->dtype_count; i++) {
        const bool down = i < 2 * tested->dtype_count;
        test_case spec = model_case(tested, i);
        spec.tokens *= shape->top_k;
        spec.product.batch = shape->experts;
        spec.product.features = down ? shape->hidden : 2 * shape->width;
        spec.product.depth = down ? shape->width : shape->hidden;
        try_fitted(tested, spec);
    }
}

static bool repeats_an_earlier_size(const weight_size *weights, int index) {
    for (int i = 0; i < index; i++) {
        if (weights[i].n == weights[index].n && weights[i].k == weights[index].k) {
            return true;
        }
    }
    return false;
}

static void model_weights(fixture *tested, bool head) {
    weight_size weights[MODEL_MAX_WEIGHTS];
    const int count = list_dense_weights(model->shape.hidden, &model->dense, weights);
    for (int w = 0; w < count; w++) {
        if (weights[w].is_head != head || repeats_an_earlier_size(weights, w)) {
            continue;
        }
        for (int64_t i = 0; i < 2 * tested->dtype_count; i++) {
            test_case spec = model_case(tested, i);
            spec.tokens = head && spec.tokens > 1 ? SAMPLED_TOKENS : spec.tokens;
            spec.product.features = weights[w].n;
            spec.product.depth = weights[w].k;
            try_fitted(tested, spec);
        }
    }
}

static void model_layers(fixture *tested) { model_weights(tested, false); }
static void model_head(fixture *tested) { model_weights(tested, true); }

/* A kernel that rounds takes none of those as they are. */
static void rounded_model(fixture *tested) {
    if (fixture_rounds_to_fp8(tested)) {
        (tested->op == AW_OP_DENSE ? model_layers : model_blocks)(tested);
    }
}

static const fixture_test model_tests[] = {
    FIXTURE_TEST(wide_outputs, PRODUCT_OPS),
    FIXTURE_TEST(model_layers, AW_OP_DENSE),
    FIXTURE_TEST(model_head, AW_OP_DENSE),
    FIXTURE_TEST(model_groups, AW_OP_GROUPED),
    FIXTURE_TEST(model_blocks, MOE_OPS),
    FP8_ACTIVATIONS_TEST(rounded_model, EXPERT_OPS | AW_OP_DENSE),
};

static const fixture_test invariance_tests[] = {INVARIANCE_SUITE};

typedef struct collector {
    fixture tested; /* first, so that collect() can find the rest */
    case_list list;
    int64_t capacity;
} collector;

static int64_t tensor_bytes(const test_case *spec) {
    int64_t total = 0;
    for (role which = 0; which < ROLE_COUNT; which++) {
        const aw_tensor tensor = case_tensor(spec, which);
        int64_t bytes = tensor.rank > 0 ? aw_dtype_bytes(tensor.dtype) : 0;
        for (int i = 0; i < tensor.rank; i++) {
            bytes *= tensor.shape[i];
        }
        total += bytes;
    }
    return total;
}

/* In the units of fixture_work, which leaves it out: each route is a search through the logits. */
static double routing_work(const test_case *spec) {
    if (spec->op != AW_OP_ROUTE && spec->op != AW_OP_MOE) {
        return 0;
    }
    const int64_t experts = case_global_experts(spec);
    const int64_t logits = spec->op == AW_OP_MOE ? experts * spec->hidden : 0;
    return (double)spec->tokens * (double)(logits + (spec->top_k + 1) * (16 * experts + 8192));
}

static void collect(fixture *tested, test_case spec, bool of_sweep) {
    (void)of_sweep;
    collector *self = (collector *)tested;
    case_list *list = &self->list;
    spec.seed = tested->next_seed++;
    spec.unguarded = false;
    if (!fixture_accepts(tested, &spec)) {
        list->refused++;
        return;
    }
    if (list->count == self->capacity) {
        self->capacity = 2 * self->capacity + 256;
        list->cases = realloc(list->cases, (size_t)self->capacity * sizeof *list->cases);
        if (!list->cases) {
            trial_stop("no memory for the list of cases");
        }
    }
    list->cases[list->count++] =
        (listed_case){.spec = spec,
                      .work = fixture_work(tested, &spec) + routing_work(&spec),
                      .bytes = tensor_bytes(&spec)};
}

/* A test's neighbouring cases are alike, so a prime stride scatters them over the rounds, and each
 * test starts elsewhere, and so in another type. The model's are in their order already. */
static void assign_rounds(case_list *list, int64_t first, bool of_model) {
    const int64_t count = list->count - first;
    for (int64_t round = 0; round < count; round++) {
        listed_case *each =
            &list->cases[first + (of_model ? round : (first + round * 7919) % count)];
        each->round = round;
        each->of_model = of_model;
    }
}

static void collect_suite(collector *self, trial_suite suite, uint64_t first_test) {
    for (int64_t i = 0; i < suite.count; i++) {
        for (unsigned op = AW_OP_ROUTE; op <= AW_OP_GROUPED; op *= 2) {
            if (!(op & suite.tests[i].ops & self->tested.kernel->ops)) {
                continue;
            }
            const int64_t first = self->list.count;
            if (!fixture_run(&self->tested, &suite.tests[i], (aw_op)op, first_test + (uint64_t)i)) {
                trial_stop("it refuses the plainest case of an operation that it serves: %s",
                           aw_last_error());
            }
            assign_rounds(&self->list, first, first_test == FIRST_OWN_TEST);
        }
    }
}

/* A kernel may have time for less than a round, so its first case of invariance leads. */
static void put_invariance_first(case_list *list) {
    for (int64_t i = 0; i < list->count; i++) {
        if (list->cases[i].spec.parts > 0) {
            list->cases[i].round = -1;
            return;
        }
    }
}

static int compare_places(const void *left, const void *right) {
    const listed_case *a = left;
    const listed_case *b = right;
    if (a->round != b->round) {
        return a->round < b->round ? -1 : 1;
    }
    return (a->spec.seed > b->spec.seed) - (a->spec.seed < b->spec.seed);
}

case_list selftest_list_cases(test_device *device, const aw_kernel *kernel) {
    collector self = {.tested = {.name = kernel->name,
                                 .kernel = kernel,
                                 .device = device,
                                 .tile = kernel->tile,
                                 .take = collect}};
    collect_suite(&self, moe_suite, 0);
    collect_suite(&self, product_suite, 0);
    collect_suite(&self, norm_suite, FIRST_NORM_TEST);
    collect_suite(&self, (trial_suite){model_tests, COUNT_OF(model_tests)}, FIRST_OWN_TEST);
    collect_suite(&self, (trial_suite){invariance_tests, COUNT_OF(invariance_tests)},
                  FIRST_INVARIANCE_TEST);
    if (self.list.count == 0) {
        trial_stop("no test has a case for its operations");
    }
    put_invariance_first(&self.list);
    qsort(self.list.cases, (size_t)self.list.count, sizeof *self.list.cases, compare_places);
    return self.list;
}

bool selftest_is_usable(const aw_kernel *kernel, const aw_device_props *props, char *reason,
                        size_t size) {
    if (fixture_takes_a_plain_case(kernel, props)) {
        return true;
    }
    test_case plain = case_plain((aw_op)(kernel->ops & -kernel->ops), AW_BF16);
    if (kernel->caps.rounds_to_fp8) {
        case_set_formats(&plain, AW_F8_E4M3, AW_DTYPE_NONE);
        plain.fp8.allowed = true;
    }
    if (plain.op == AW_OP_ROUTE) {
        const aw_problem problem = trial_problem(&plain);
        snprintf(reason, size, "%s", aw_refusal_of(kernel, props, &problem));
        return false;
    }
    aw_context planner = {.props = *props, .forced = kernel};
    int64_t bytes = 0;
    trial_plan(&(test_device){.context = &planner, .props = props}, &plain, &bytes);
    static const char lead[] = " says: ";
    const char *own_words = strstr(aw_last_error(), lead);
    snprintf(reason, size, "%s", own_words ? own_words + strlen(lead) : aw_last_error());
    return false;
}
