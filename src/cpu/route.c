/* route_cpu_plain. Each of the k is found by a pass over the keys, which needs no workspace. */
#include "cpu/route.h"

#include "core/elements.h"
#include "core/sizes.h"
#include "cpu/matrix.h"

#include <float.h>
#include <math.h>

enum { TASK_TOKENS = 16, HELD_KEYS = 1024 };

typedef struct choice {
    double rank;
    int64_t id;
} choice;

/* One token's routing. */
typedef struct router {
    const aw_scoring *scoring;
    const aw_tensor *logits;
    int64_t token, count;
    float largest, total; /* of a softmax: its largest logit, and its divisor */
    const double *ranks;  /* of the first HELD_KEYS experts; the rest are worked out in each pass */
} router;

static float rounded(int32_t dtype, float value) {
    return dtype == AW_BF16  ? aw_bf16_to_float(aw_float_to_bf16(value))
           : dtype == AW_F16 ? aw_f16_to_float(aw_float_to_f16(value))
                             : value;
}

static float logit_of(const router *r, int64_t id) {
    const aw_scoring *s = r->scoring;
    const float given =
        aw_load_float(r->logits->data, r->logits->dtype, aw_index_of(r->logits, r->token, id));
    const float logit = rounded(s->logits_dtype, given + aw_float_at(&s->logit_bias, 0, id));
    return s->softcap > 0 ? s->softcap * tanhf(logit / s->softcap) : logit;
}

/* NaN ranks first, so that the order stays total. */
static choice choice_of(float key, int64_t id) {
    return (choice){isnan(key) ? INFINITY : key == INFINITY ? DBL_MAX : key, id};
}

static bool comes_before(choice a, choice b) {
    return a.rank > b.rank || (a.rank == b.rank && a.id < b.id);
}

static float sparse_mixer(const router *r, int64_t id) {
    const int32_t dtype = r->scoring->scores_dtype;
    const float own = logit_of(r, id);
    const float threshold = rounded(dtype, 2 * r->scoring->jitter);
    float total = 0;
    for (int64_t other = 0; other < r->count; other++) {
        const float logit = logit_of(r, other);
        const float gap = rounded(dtype, rounded(dtype, own - logit) / fmaxf(fabsf(logit), own));
        if (!comes_before(choice_of(logit, other), choice_of(own, id)) && !(gap > threshold)) {
            total += expf(logit - own);
        }
    }
    /* As in any softmax, an infinite largest logit spoils all, and another of -Inf gives 0. */
    return isinf(r->largest) ? NAN : isinf(own) ? 0 : 1 / total;
}

static float score_of(const router *r, int64_t id) {
    const int32_t dtype = r->scoring->scores_dtype;
    const float logit = logit_of(r, id);
    switch (r->scoring->score) {
    case AW_SOFTMAX:
        return rounded(dtype, expf(logit - r->largest) / r->total);
    case AW_SIGMOID:
        return rounded(dtype, 1 / (1 + expf(-logit)));
    case AW_SQRT_SOFTPLUS:
        return rounded(
            dtype, sqrtf(rounded(dtype, logit > AW_SOFTPLUS_KNEE ? logit : log1pf(expf(logit)))));
    default:
        return rounded(dtype, sparse_mixer(r, id));
    }
}

static float key_of(const router *r, int64_t id) {
    const aw_scoring *s = r->scoring;
    if (!s->selection_bias.data) {
        return logit_of(r, id);
    }
    const float base = s->bias_on_logits ? logit_of(r, id) : score_of(r, id);
    return rounded(s->sums_dtype, base + aw_float_at(&s->selection_bias, 0, id));
}

static const choice before_all = {INFINITY, -1};

/* The best expert of a set of groups that comes after `previous`. */
static choice next_choice(const router *r, uint32_t groups, choice previous) {
    const int64_t size = r->count / r->scoring->groups;
    choice best = {.id = -1};
    for (int group = 0; group < r->scoring->groups; group++) {
        for (int64_t id = group * size; (groups >> group & 1) && id < (group + 1) * size; id++) {
            const choice own =
                id < HELD_KEYS ? (choice){r->ranks[id], id} : choice_of(key_of(r, id), id);
            if (comes_before(previous, own) && (best.id < 0 || own.rank > best.rank)) {
                best = own;
            }
        }
    }
    return best;
}

static choice rank_group(const router *r, int group) {
    const aw_scoring *s = r->scoring;
    const choice best = next_choice(r, 1U << group, before_all);
    if (s->group_top == 1) {
        return (choice){best.rank, group};
    }
    const int64_t second = next_choice(r, 1U << group, best).id;
    float (*const term)(const router *, int64_t) = s->selection_bias.data ? key_of : score_of;
    return choice_of(rounded(s->sums_dtype, term(r, best.id) + term(r, second)), group);
}

static uint32_t best_groups(const router *r) {
    const int count = r->scoring->groups;
    choice ranks[AW_MAX_GROUPS] = {{0}};
    for (int group = 0; count > 1 && group < count; group++) {
        ranks[group] = rank_group(r, group);
    }
    uint32_t kept = 0;
    for (int group = 0; group < count; group++) {
        int better = 0;
        for (int other = 0; other < count; other++) {
            better += comes_before(ranks[other], ranks[group]);
        }
        kept |= (uint32_t)(better < r->scoring->top_groups) << group;
    }
    return kept;
}

static void prepare_softmax(router *r) {
    r->largest = -INFINITY;
    for (int64_t id = 0; id < r->count; id++) {
        const float logit = logit_of(r, id);
        r->largest = logit > r->largest ? logit : r->largest;
    }
    /* Renormalising cancels the divisor. */
    const bool cancels = r->scoring->plain && r->scoring->renormalize;
    r->total = cancels ? 1 : 0;
    for (int64_t id = 0; !cancels && id < r->count; id++) {
        r->total += expf(logit_of(r, id) - r->largest);
    }
}

static int64_t chosen_id(const aw_tensor *ids, int64_t token, int64_t slot) {
    return aw_load_integer(ids->data, ids->dtype, aw_index_of(ids, token, slot));
}

static void route_token(const aw_routing *routing, int64_t token) {
    const aw_tensor *ids = &routing->ids;
    const aw_tensor *weights = &routing->weights;
    const aw_scoring *s = &routing->scoring;
    const int64_t top_k = ids->shape[1];
    router r = {.scoring = s,
                .logits = &routing->logits,
                .token = token,
                .count = routing->logits.shape[1]};
    if (s->score == AW_SOFTMAX || s->score == AW_SPARSE_MIXER) {
        prepare_softmax(&r);
    }
    double ranks[HELD_KEYS] = {0};
    for (int64_t id = 0; id < aw_min(r.count, HELD_KEYS); id++) {
        ranks[id] = choice_of(key_of(&r, id), id).rank;
    }
    r.ranks = ranks;

    const uint32_t groups = best_groups(&r);
    choice chosen = before_all;
    float total = 0;
    for (int64_t slot = 0; slot < top_k; slot++) {
        chosen = next_choice(&r, groups, chosen);
        aw_store_integer(ids->data, ids->dtype, aw_index_of(ids, token, slot), chosen.id);
        total += score_of(&r, chosen.id);
    }

    /* A NaN spoils every weight, even from a group that is left out. */
    const int64_t first =
        s->groups > 1 ? next_choice(&r, ~0U, before_all).id : chosen_id(ids, token, 0);
    total = isnan(key_of(&r, first)) ? NAN : s->renormalize ? total + s->epsilon : 1;
    for (int64_t slot = 0; slot < top_k; slot++) {
        const int64_t id = chosen_id(ids, token, slot);
        const float own = s->expert_scales.data ? aw_float_at(&s->expert_scales, 0, id) : 1;
        aw_store_float(weights->data, weights->dtype, aw_index_of(weights, token, slot),
                       score_of(&r, id) / total * s->scale * own);
    }
}

static void route_task(void *user, int64_t index, aw_scratch *scratch) {
    (void)scratch;
    const aw_routing *routing = user;
    const int64_t end = aw_min((index + 1) * TASK_TOKENS, routing->logits.shape[0]);
    for (int64_t token = index * TASK_TOKENS; token < end; token++) {
        route_token(routing, token);
    }
}

void aw_route_tokens(aw_pool *pool, aw_routing *routing) {
    aw_parallel_for(pool, aw_ceil_div(routing->logits.shape[0], TASK_TOKENS), route_task, routing,
                    NULL);
}

/* About a nanosecond for each logit of each pass. */
static double cost(const aw_device_props *props, const aw_problem *p) {
    const int64_t visits = p->tokens * (p->top_k + 1) * p->global_experts;
    return 1e-3 * (double)visits / props->processors;
}

static aw_status launch(void *device, const aw_problem *p, void *workspace, aw_stream stream) {
    (void)workspace;
    (void)stream;
    aw_routing routing = {p->logits, p->ids, p->weights, p->router.scoring};
    aw_route_tokens(device, &routing);
    return AW_OK;
}

const aw_kernel aw_route_cpu_plain = {
    .name = "route_cpu_plain",
    .ops = AW_OP_ROUTE,
    .device = AW_DEVICE_CPU,
    .tile = {.m = TASK_TOKENS, .n = 1, .k = 1},
    .caps = {.scores = AW_CPU_SCORES, .order = AW_CPU_PLAIN_ORDER},
    .refusal = aw_refuses_nothing,
    .cost = cost,
    .workspace_bytes = aw_needs_no_workspace,
    .launch = launch,
};
