/* A test case: all that decides one call and its inputs. Zero is each field's plainest value. */
#ifndef AW_CHECK_CASES_SPEC_H
#define AW_CHECK_CASES_SPEC_H

#include "operand.h"

typedef enum role {
    ROLE_X,
    ROLE_LOGITS,
    ROLE_ROUTER,
    ROLE_GATE_UP,
    ROLE_DOWN,
    ROLE_EXPERT_MAP,
    ROLE_SHARED_GATE_PROJ,
    ROLE_SHARED_UP_PROJ,
    ROLE_SHARED_DOWN_PROJ,
    ROLE_SHARED_GATE,
    ROLE_W, /* a product's weight */
    ROLE_GATE_UP_SCALES,
    ROLE_UP_SCALES,
    ROLE_DOWN_SCALES,
    ROLE_SHARED_GATE_PROJ_SCALES,
    ROLE_SHARED_UP_PROJ_SCALES,
    ROLE_SHARED_DOWN_PROJ_SCALES,
    ROLE_W_SCALES,
    ROLE_BIAS,
    ROLE_SELECTION_BIAS,
    ROLE_NORM_WEIGHT,
    ROLE_POINTERS, /* [3, batch]: to each matrix of x, w and y */
    ROLE_OFFSETS,
    ROLE_IDS,
    ROLE_WEIGHTS,
    ROLE_NORM_X,
    ROLE_RESIDUAL,
    ROLE_SUM,
    ROLE_Y,
    ROLE_LOGIT_BIAS,
    ROLE_EXPERT_SCALES,
    ROLE_GATE_UP_BIAS,
    ROLE_DOWN_BIAS,
    ROLE_ROUTER_X,
    ROLE_X_SCALE, /* this and the next: of FP8 activations */
    ROLE_ACTIVATION_SCALE,
    ROLE_COUNT,
    /* A test that draws a number for each role stops here, unless it is one of the options'. So a
     * new role changes no case that does not have it. */
    PLAIN_ROLE_COUNT = ROLE_LOGIT_BIAS
} role;

/* Which experts the tokens take. An operation treats a pattern not meant for it as the first. */
typedef enum pattern {
    ROUTES_RANDOM,     /* distinct within a token, where k allows */
    ROUTES_SAME,       /* experts, block: every token takes the same k */
    ROUTES_ONE_EXPERT, /* experts: every route of every token takes the last */
    ROUTES_SKEWED,     /* experts: low ids are far more likely, and a token may repeat one */
    ROUTES_LADDER,     /* experts: expert e gets first_rows + e rows, and spare routes get -1 */
    ROUTES_SOME_BAD,   /* experts: half of the ids are invalid, with NaN weights */
    ROUTES_ALL_BAD,    /* experts: all are */
    LOGITS_TIED,       /* routing, block: few distinct values, exact in any order of summing */
    LOGITS_MASKED,     /* routing: most are -Inf */
    LOGITS_SPOILED     /* routing: every other token has a NaN or +Inf, or nothing but -Inf */
} pattern;

/* The function through which a dense product is called. GEMM is column-major if y is transposed. */
typedef enum product_call { CALL_LINEAR, CALL_GEMM, CALL_GEMV, CALL_NORM } product_call;

/* How a product's x, w or y differs from a batch of row-major matrices, whatever its layout. */
enum {
    FORM_TRANSPOSED = 1,
    FORM_SHARED = 2,   /* one matrix serves the whole batch */
    FORM_POINTERS = 4, /* GEMM only */
    FORM_REVERSED = 8  /* GEMV only: a negative increment */
};

typedef enum bias_kind { BIAS_NONE, BIAS_NARROW, BIAS_WIDE } bias_kind;

typedef enum group_pattern {
    GROUPS_RANDOM,
    GROUPS_EVEN,
    GROUPS_AROUND_TILE, /* sizes at and around group_tile, with 0 and 1 among them */
    GROUPS_ONE,         /* one in the middle has every row */
    GROUPS_SKEWED,      /* half are empty, and the first few have most rows */
    GROUPS_SHORT,       /* a third of the rows belong to none */
    GROUPS_EMPTY,
    GROUPS_BAD /* offsets fall, and lie below 0 and beyond M */
} group_pattern;

typedef struct product_spec {
    product_call call;
    int64_t batch, features, depth; /* B or G, N and K */
    float alpha, beta;              /* powers of two, unless there are fractions */
    bias_kind bias;
    aw_activation activation;
    bool fractions;            /* and not small whole numbers, whose result is exact */
    bool wide_y, wide_offsets; /* fp32 and int64 */
    bool allow_tf32, zero_rest;
    bool column_major; /* GEMV only */
    unsigned forms[ROLE_COUNT];
    group_pattern groups;
    int64_t group_tile;
} product_spec;

typedef enum value_pattern {
    VALUES_RANDOM,
    VALUES_LONE_CODES,         /* FP8: a row has one weight that is not 0, each code in turn */
    VALUES_SOME_SCALES_VANISH, /* a third are 0, and a third 1e-37 */
    VALUES_TINY_SCALES         /* all are one or the other */
} value_pattern;

/* A format of none is the type of x. */
typedef struct quantised_spec {
    aw_dtype first, down; /* first: a product's weight, or gate and up */
    aw_dtype shared_first, shared_down;
    aw_dtype scale_dtype; /* none: fp32. int4 has bf16 for that. */
    bool scaled_apart;    /* FP8: gate and up have scales of their own */
    value_pattern values; /* in a product, any but the first needs fractions */
} quantised_spec;

/* With FP8 activations each token and each block of 128 has a size of its own. And then: */
typedef enum token_pattern {
    TOKENS_UNEVEN,
    TOKENS_SOME_ZERO, /* whole rows, and whole blocks */
    TOKENS_OUTLIERS,  /* a few elements are so much larger that the rest turn subnormal */
    TOKENS_SATURATING /* static scales are too small for many */
} token_pattern;

/* As aw_fp8_desc. It counts only in a call that can have one. */
typedef struct fp8_spec {
    bool allowed;
    aw_fp8_scaling scaling;
    token_pattern tokens; /* in a product, any but the first needs fractions */
} fp8_spec;

/* The norm that writes x, in a linear layer or in a block whose y is not in place. */
typedef struct norm_spec {
    bool present, adds;
    bool x_in_place, sum_in_place;
    bool wide_weight; /* fp32 */
    bool zero_centered;
    float epsilon;
} norm_spec;

/* As aw_router_desc. A vector is given by its type. */
typedef struct router_spec {
    aw_score score;
    aw_dtype logit_bias, selection_bias, expert_scales;
    aw_dtype logits_dtype, scores_dtype;
    int32_t groups, top_groups, group_top;
    float scale, epsilon, softcap, jitter;
    bool bias_on_logits;
    bool wide_weights, own_input; /* in the block: an fp32 router, and router_x */
} router_spec;

/* As aw_mlp_desc. */
typedef struct mlp_spec {
    aw_activation activation;
    bias_kind gate_up_bias, down_bias;
    float limit, shared_limit, slope, up_offset;
    bool ungated, interleaved, weight_on_input, limit_after;
} mlp_spec;

typedef struct test_case {
    aw_op op;
    aw_dtype dtype;         /* of x, or of the logits */
    aw_dtype ids_dtype;     /* none: the block does not report them */
    aw_dtype weights_dtype; /* likewise */
    aw_dtype map_dtype;     /* none: no expert_map */
    int64_t tokens, hidden, width, shared_width, experts, top_k;
    int64_t absent_experts; /* G - E, with an expert_map */
    pattern routes;
    router_spec router;
    mlp_spec mlp;
    int64_t first_rows;
    int64_t parts;  /* of the batch, each of which must give its tokens the same bits */
    int scale_log2; /* of the deviation of x or of the logits */
    bool shared_gate, renormalize, constant_weights, in_place;
    bool invariant; /* as aw_invariance; see trial_context */
    bool unguarded; /* each buffer is a whole allocation, for a sanitizer to watch */
    int64_t workspace_offset;
    layout layouts[ROLE_COUNT];
    product_spec product;
    quantised_spec quantised;
    fp8_spec fp8;
    norm_spec norm;
    uint64_t seed;
} test_case;

enum { CASE_LINE_BYTES = 1024 };

/* A small case that every kernel should take: T 5, H 64, I 64, E 4, k 2. For a product, N and K
 * are 128, and there are 4 groups. */
test_case case_plain(aw_op op, aw_dtype dtype);

static inline bool case_is_product(const test_case *spec) {
    return spec->op == AW_OP_DENSE || spec->op == AW_OP_GROUPED;
}

int64_t case_global_experts(const test_case *spec);

/* Whether each call brings it anew. All of these but the offsets have a row for each token. */
bool role_is_of_batch(role which);

bool case_is_output(const test_case *spec, role which);

const char *activation_name(aw_activation value);
const char *role_name(role which);
void case_append(char line[CASE_LINE_BYTES], bool wanted, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#endif
