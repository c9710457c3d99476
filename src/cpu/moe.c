/* The routed experts, or the whole block, for any shape and strides.
 *
 *   1. The whole block computes its logits and routes them.
 *   2. Routes are sorted by expert and cut into groups.
 *   3. A task for each group and some of the I columns gathers its rows of x, and stores
 *      their gating.
 *   4. A task for some of the H columns goes through every group, adds each route's weighted output
 *      to its token's sum, and writes those columns of y, which may by then overwrite x.
 *
 * The shared expert is a second bank, of one expert to which every token has a route. A token's sum
 * runs in the order of its experts and belongs to one task, so neither the threads nor other
 * tokens' routes change its bits; and the tasks of step 4 are equal, however the routes fall. */
#include "cpu/moe.h"

#include "core/elements.h"
#include "core/product.h"
#include "core/status.h"
#include "cpu/activation.h"
#include "cpu/product.h"
#include "cpu/route.h"
#include "cpu/sort.h"

#include <math.h>

/* ---- The workspace ---- */

typedef struct bank_layout {
    int64_t tokens, weights, groups, activations;
} bank_layout;

typedef struct layout {
    int64_t sums, cursors;
    int64_t logits, ids, weights;
    bank_layout routed, shared;
    int64_t bytes;
} layout;

/* bf16 has fp32's range, and its instructions need it. fp16 could overflow. */
static aw_dtype activation_type(const aw_problem *p) {
    return p->dtype == AW_BF16 ? AW_BF16 : AW_F32;
}

static int64_t reserve(layout *at, int64_t count, size_t element_bytes) {
    return aw_reserve(&at->bytes, count * (int64_t)element_bytes);
}

static bank_layout lay_out_bank(layout *at, int64_t routes, int64_t experts, int64_t row_bytes) {
    bank_layout bank;
    bank.tokens = reserve(at, routes, sizeof(int32_t));
    bank.weights = reserve(at, routes, sizeof(float));
    bank.groups =
        reserve(at, routes / AW_MOST_ROWS + aw_min(routes, experts), sizeof(aw_route_group));
    bank.activations = reserve(at, routes, (size_t)row_bytes);
    return bank;
}

static layout lay_out(const aw_problem *p) {
    const int64_t routes = p->tokens * p->top_k;
    const int64_t element = aw_dtype_bytes(activation_type(p));
    layout at = {0};
    at.sums = reserve(&at, p->tokens * p->hidden, sizeof(float));
    at.cursors = reserve(&at, p->experts, sizeof(int32_t));
    at.routed = lay_out_bank(&at, routes, p->experts, p->width * element);
    if (p->op == AW_OP_MOE) {
        at.logits = reserve(&at, p->tokens * p->global_experts, sizeof(float));
        at.ids = reserve(&at, routes, sizeof(int32_t));
        at.weights = reserve(&at, routes, sizeof(float));
    }
    if (p->shared_width > 0) {
        at.shared = lay_out_bank(&at, p->tokens, 1, p->shared_width * element);
    }
    return at;
}

int64_t aw_cpu_moe_workspace(const aw_device_props *props, const aw_problem *problem) {
    (void)props;
    return lay_out(problem).bytes;
}

/* ---- What the tasks share ---- */

/* Experts of one width, and the routes to them. */
typedef struct bank {
    const aw_mlp *mlp;
    int64_t width;
    double expert_rows;    /* on average */
    int64_t task_features; /* of step 3 */
    aw_sorted_routes sorted;
    aw_cpu_matrix activations; /* [routes, width] */
} bank;

typedef struct call {
    const aw_problem *problem;
    const aw_loops *loops;
    aw_pool *pool;
    aw_scratch *scratch; /* the calling thread's */
    char *workspace;
    layout at;
    int threads;
    aw_cpu_matrix x, y;
    int64_t task_columns; /* of step 4 */
    bank routed, shared;
} call;

/* ---- Gate and up ---- */

static int64_t activation_tasks(const bank *experts) {
    return experts->sorted.group_count > 0
               ? experts->sorted.group_count * aw_ceil_div(experts->width, experts->task_features)
               : 0;
}

/* The biases of some rows of an expert's matrix. False if there are none. */
static bool stage_bias(const aw_floats *bias, int64_t expert, int64_t first, int64_t count,
                       float *to) {
    for (int64_t i = 0; bias->data && i < count; i++) {
        to[i] = aw_float_at(bias, expert, first + i);
    }
    return bias->data != NULL;
}

/* aw_gating, once the sums have their weight and biases. Leaves the result in `gate`. */
static void apply_gating(const call *c, const aw_gating *g, float *gate, float *up, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        gate[i] = aw_at_most(gate[i], g->gate_limit);
        up[i] = aw_within(up[i], g->up_limit) + g->up_offset;
    }
    if (g->activation == AW_SILU && isinf(g->activated_limit)) {
        c->loops->swiglu(gate, up, g->slope, count);
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        const float activated = aw_activate((aw_activation)g->activation, gate[i], g->slope);
        gate[i] = aw_at_most(activated, g->activated_limit) * up[i];
    }
}

/* Turns a group's sums for `count` features into their activations. */
static void gate_rows(const call *c, const bank *experts, const aw_route_group *group,
                      int64_t column, int64_t count, aw_scratch *scratch) {
    const aw_gating *g = &experts->mlp->gating;
    float gate_bias[AW_SECOND_SUMS];
    float up_bias[AW_SECOND_SUMS];
    const bool gate_biased = stage_bias(&g->gate_bias, group->expert, column, count, gate_bias);
    const bool up_biased = stage_bias(&g->up_bias, group->expert, column, count, up_bias);
    for (int64_t row = 0; row < group->count; row++) {
        float *gate = scratch->sums[row];
        float *up = gate + AW_SECOND_SUMS;
        if (g->swiglu) {
            c->loops->swiglu(gate, up, 1, count);
            continue;
        }
        const float weight = g->weight_on_input ? experts->sorted.weights[group->first + row] : 1;
        for (int64_t i = 0; i < count; i++) {
            gate[i] = gate[i] * weight + (gate_biased ? gate_bias[i] : 0);
            up[i] = g->ungated ? 1 : up[i] * weight + (up_biased ? up_bias[i] : 0);
        }
        apply_gating(c, g, gate, up, count);
    }
}

/* Whether most experts in use will have one token or two, and none can have too many. */
static bool decodes(const call *c, const bank *experts) {
    const aw_problem *p = c->problem;
    return !p->invariant && (p->tokens <= 2 || experts->expert_rows <= 0.5) &&
           p->tokens * p->top_k <= AW_DECODED_ROWS;
}

static void activate(void *user, int64_t index, aw_scratch *scratch) {
    const call *c = user;
    /* The shared expert's tasks are the longest, so they go first. */
    const bank *experts = &c->shared;
    if (index >= activation_tasks(experts)) {
        index -= activation_tasks(experts);
        experts = &c->routed;
    }
    const aw_mlp *mlp = experts->mlp;
    const int64_t parts = aw_ceil_div(experts->width, experts->task_features);
    const aw_route_group *group = &experts->sorted.groups[index / parts];
    const int64_t column = index % parts * experts->task_features;
    aw_block block = {.inputs = c->x,
                      .row_of = experts->sorted.tokens + group->first,
                      .weights = aw_cpu_weights_at(mlp->gate.view, group->expert, column),
                      .rows = group->count,
                      .features = aw_min(experts->task_features, experts->width - column),
                      .terms = c->problem->hidden,
                      .decodes = decodes(c, experts)};
    if (!mlp->gating.ungated) {
        block.second = aw_cpu_weights_at(mlp->up.view, group->expert, column);
    }
    aw_multiply(c->loops, &block, scratch);
    gate_rows(c, experts, group, column, block.features, scratch);
    for (int64_t i = 0; i < block.rows; i++) {
        c->loops->store(scratch->sums[i], block.features,
                        aw_cpu_corner(experts->activations, group->first + i, column));
    }
}

/* ---- Down, and the weighted sum ---- */

static aw_cpu_weights down_of(const bank *experts, int64_t group, int64_t column) {
    return aw_cpu_weights_at(experts->mlp->down.view, experts->sorted.groups[group].expert, column);
}

static void add_outputs(const call *c, const bank *experts, int64_t column, int64_t columns,
                        float *sums, aw_scratch *scratch) {
    const aw_sorted_routes *sorted = &experts->sorted;
    for (int64_t g = 0; g < sorted->group_count; g++) {
        const int64_t first = sorted->groups[g].first;
        const aw_block block = {.inputs = aw_cpu_corner(experts->activations, first, 0),
                                .weights = down_of(experts, g, column),
                                .next = g + 1 < sorted->group_count
                                            ? down_of(experts, g + 1, column).values.data
                                            : NULL,
                                .rows = sorted->groups[g].count,
                                .features = columns,
                                .terms = experts->width,
                                .decodes = decodes(c, experts)};
        aw_multiply(c->loops, &block, scratch);
        float bias[AW_MOST_FEATURES];
        const bool biased =
            stage_bias(&experts->mlp->down_bias, sorted->groups[g].expert, column, columns, bias);
        for (int64_t i = 0; i < block.rows; i++) {
            if (biased) {
                aw_add_scaled(scratch->sums[i], 1, bias, columns);
            }
            aw_add_scaled(sums + sorted->tokens[first + i] * columns,
                          experts->mlp->gating.weight_on_input ? 1 : sorted->weights[first + i],
                          scratch->sums[i], columns);
        }
    }
}

static void project_down(void *user, int64_t index, aw_scratch *scratch) {
    const call *c = user;
    const aw_problem *p = c->problem;
    const int64_t column = index * c->task_columns;
    const int64_t columns = aw_min(c->task_columns, p->hidden - column);
    float *sums = (float *)(c->workspace + c->at.sums) + column * p->tokens; /* [T, columns] */
    memset(sums, 0, (size_t)(p->tokens * columns) * sizeof(float));
    add_outputs(c, &c->routed, column, columns, sums, scratch);
    add_outputs(c, &c->shared, column, columns, sums, scratch);
    for (int64_t token = 0; token < p->tokens; token++) {
        c->loops->store(sums + token * columns, columns, aw_cpu_corner(c->y, token, column));
    }
}

/* ---- The steps ---- */

static aw_tensor scratch_matrix(const call *c, int64_t offset, aw_dtype dtype, int64_t columns) {
    const int64_t rows = c->problem->tokens;
    return aw_matrix(c->workspace + offset, rows * columns * aw_dtype_bytes(dtype), dtype, rows,
                     columns);
}

/* The factors of a product have one type, so an fp32 router's input is widened, in the room of the
 * sums, which is still free. */
static aw_tensor input_of_router(const call *c) {
    const aw_router *router = &c->problem->router;
    const aw_tensor *x = &router->x;
    if ((aw_dtype)x->dtype == router->weight.view.dtype) {
        return *x;
    }
    const aw_tensor wide = scratch_matrix(c, c->at.sums, AW_F32, x->shape[1]);
    for (int64_t token = 0; token < x->shape[0]; token++) {
        for (int64_t i = 0; i < x->shape[1]; i++) {
            ((float *)wide.data)[aw_index_of(&wide, token, i)] =
                aw_load_float(x->data, x->dtype, aw_index_of(x, token, i));
        }
    }
    return wide;
}

static void project(const call *c, const aw_tensor *x, const aw_weight *weights,
                    const aw_tensor *output) {
    const aw_problem *p = c->problem;
    const aw_product product = {.batch = 1,
                                .m = p->tokens,
                                .n = weights->rows,
                                .k = p->hidden,
                                .x = aw_matrices_of(x),
                                .w = weights->view,
                                .y = aw_matrices_of(output),
                                .alpha = 1};
    aw_cpu_multiply_all(c->pool, c->loops, &product, c->problem->invariant, c->scratch);
}

/* The caller's ids and weights are optional, and may be narrower than those that we use. */
static void report_routing(const aw_problem *p, const int32_t *ids, const float *weights) {
    for (int64_t token = 0; token < p->tokens; token++) {
        for (int64_t slot = 0; slot < p->top_k; slot++) {
            const int64_t route = token * p->top_k + slot;
            if (p->ids.dtype != AW_DTYPE_NONE) {
                aw_store_integer(p->ids.data, p->ids.dtype, aw_index_of(&p->ids, token, slot),
                                 ids[route]);
            }
            if (p->weights.dtype != AW_DTYPE_NONE) {
                aw_store_float(p->weights.data, p->weights.dtype,
                               aw_index_of(&p->weights, token, slot), weights[route]);
            }
        }
    }
}

/* The bank's width is set. */
static void place_bank(const call *c, bank *experts, const bank_layout *at) {
    experts->sorted = (aw_sorted_routes){.tokens = (int32_t *)(c->workspace + at->tokens),
                                         .weights = (float *)(c->workspace + at->weights),
                                         .groups = (aw_route_group *)(c->workspace + at->groups)};
    const aw_dtype dtype = activation_type(c->problem);
    experts->activations =
        (aw_cpu_matrix){c->workspace + at->activations, dtype,
                        experts->width * aw_dtype_bytes(dtype), aw_dtype_bytes(dtype)};
}

static void prepare_routed(call *c) {
    const aw_problem *p = c->problem;
    aw_routing routing = {.ids = p->ids, .weights = p->weights, .scoring = p->router.scoring};
    if (p->op == AW_OP_MOE) {
        routing.logits = scratch_matrix(c, c->at.logits, AW_F32, p->global_experts);
        routing.ids = scratch_matrix(c, c->at.ids, AW_I32, p->top_k);
        routing.weights = scratch_matrix(c, c->at.weights, AW_F32, p->top_k);
        const aw_tensor x = input_of_router(c);
        project(c, &x, &p->router.weight, &routing.logits);
        aw_route_tokens(c->pool, &routing);
        report_routing(p, routing.ids.data, routing.weights.data);
    }
    bank *experts = &c->routed;
    *experts = (bank){.mlp = &p->routed,
                      .width = p->width,
                      .expert_rows = (double)(p->tokens * p->top_k) / (double)p->global_experts};
    place_bank(c, experts, &c->at.routed);
    aw_sort_routes(p, &routing.ids, &routing.weights, (int32_t *)(c->workspace + c->at.cursors),
                   &experts->sorted);
}

static void prepare_shared(call *c) {
    const aw_problem *p = c->problem;
    bank *expert = &c->shared;
    *expert = (bank){.mlp = &p->shared, .width = p->shared_width, .expert_rows = (double)p->tokens};
    place_bank(c, expert, &c->at.shared);
    aw_append_groups(&expert->sorted, 0, 0, (int32_t)p->tokens);
    const bool gated = p->shared_gate.view.dtype != AW_DTYPE_NONE;
    if (gated) {
        const aw_tensor logits = scratch_matrix(c, c->at.shared.weights, AW_F32, 1);
        project(c, &p->x, &p->shared_gate, &logits);
    }
    float *weights = expert->sorted.weights;
    for (int32_t token = 0; token < p->tokens; token++) {
        expert->sorted.tokens[token] = token;
        weights[token] = gated ? 1 / (1 + expf(-weights[token])) : 1;
    }
}

static void share_out(const call *c, bank *experts) {
    if (experts->sorted.group_count > 0) {
        const aw_weight_set weights = {c->routed.sorted.group_count + c->shared.sorted.group_count,
                                       experts->width, c->problem->hidden, experts->mlp->gate.view,
                                       experts->expert_rows};
        experts->task_features = aw_task_features(weights, AW_SECOND_SUMS, c->threads);
    }
}

aw_status aw_cpu_moe(aw_pool *pool, const aw_loops *loops, const aw_problem *p, void *workspace) {
    const double work =
        (double)p->tokens * (double)p->hidden * (double)(p->top_k * p->width + p->shared_width);
    call c = {.problem = p,
              .loops = loops,
              .pool = pool,
              .workspace = workspace,
              .at = lay_out(p),
              .threads = aw_threads_for(pool, work),
              .x = aw_cpu_matrix_at(aw_matrices_of(&p->x), 0),
              .y = aw_cpu_matrix_at(aw_matrices_of(&p->y), 0)};
    AW_TRY(aw_borrow_scratch(pool, &c.scratch));
    prepare_routed(&c);
    if (p->shared_width > 0) {
        prepare_shared(&c);
    }
    share_out(&c, &c.routed);
    share_out(&c, &c.shared);
    aw_parallel_for(pool, activation_tasks(&c.routed) + activation_tasks(&c.shared), activate, &c,
                    c.scratch);
    const aw_weight_set down = {1, p->hidden, p->width, p->routed.down.view, c.routed.expert_rows};
    c.task_columns = aw_task_features(down, AW_MOST_FEATURES, c.threads);
    aw_parallel_for(pool, aw_ceil_div(p->hidden, c.task_columns), project_down, &c, c.scratch);
    aw_return_scratch(pool, c.scratch);
    return AW_OK;
}
