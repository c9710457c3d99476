#include "moe.h"

#include "fp8.h"
#include "product.h"
#include "view.h"
#include "weight_value.h"

#include "core/sizes.h"

#include <stdlib.h>

/* Evenly spaced rows of one matrix. */
typedef struct factor {
    aw_tensor weight;
    const aw_tensor *scales;
    const aw_tensor *bias; /* NULL, absent, or with an element for each row of each matrix */
    int64_t matrix, first_row, row_step;
    int64_t first_scaled_row; /* where the blocks of FP8 scales begin */
    int32_t dtype;            /* of x, in which the products are made */
} factor;

typedef struct expert {
    factor gate, up, down; /* [I, H], [I, H] and [H, I] */
    const aw_mlp_desc *mlp;
    double limit;
    fp8_rounding rounding; /* of its activations, if down's are rounded */
    int64_t repeats;       /* of it among the token's routes, which all round alike */
} expert;

/* What a factor multiplies. */
typedef struct dot_input {
    const bounded *values;
    const fp8_row *rounded; /* optional: for FP8 weights */
    fp8_moves *moves;       /* optional: as in fp8_dot */
} dot_input;

/* One token's y. */
typedef struct token_sum {
    dot_input x;
    int64_t routes;
    bounded *y;
    /* Beside y while it is summed: the activations of two experts round independently. */
    fp8_moves *moves;
    double largest; /* of what a kernel may keep in the type of x */
} token_sum;

static factor factor_of(const aw_moe_desc *block, const aw_tensor *weight, const aw_tensor *scales,
                        int64_t matrix) {
    return (factor){.weight = *weight,
                    .scales = scales,
                    .matrix = matrix,
                    .row_step = 1,
                    .dtype = block->x.dtype};
}

static const aw_mlp_desc *mlp_of(const aw_moe_desc *block) {
    static const aw_mlp_desc plain = AW_INIT(aw_mlp_desc);
    return block->mlp ? block->mlp : &plain;
}

static expert routed_expert(const aw_moe_desc *block, int64_t matrix) {
    const aw_mlp_desc *mlp = mlp_of(block);
    const int64_t width = block->down.shape[2];
    const factor first = factor_of(block, &block->gate_up, &block->gate_up_scales, matrix);
    expert self = {.gate = first,
                   .up = first,
                   .down = factor_of(block, &block->down, &block->down_scales, matrix),
                   .mlp = mlp,
                   .limit = mlp->limit > 0 ? mlp->limit : INFINITY};
    if (block->fp8_activations) {
        self.rounding = fp8_rounding_of_activations(block->fp8_activations);
    }
    self.gate.bias = self.up.bias = &mlp->gate_up_bias;
    self.down.bias = &mlp->down_bias;
    if (mlp->interleaved) {
        self.gate.row_step = self.up.row_step = 2;
    }
    self.up.first_row = mlp->ungated ? 0 : (mlp->interleaved ? 1 : width);
    if (view_is_present(&block->up_scales)) {
        self.up.scales = &block->up_scales;
        self.up.first_scaled_row = width;
    }
    return self;
}

static expert shared_expert(const aw_moe_desc *block) {
    const aw_mlp_desc *mlp = mlp_of(block);
    return (expert){factor_of(block, &block->shared_gate_proj, &block->shared_gate_proj_scales, 0),
                    factor_of(block, &block->shared_up_proj, &block->shared_up_proj_scales, 0),
                    factor_of(block, &block->shared_down_proj, &block->shared_down_proj_scales, 0),
                    mlp,
                    mlp->shared_limit > 0 ? mlp->shared_limit : INFINITY,
                    {AW_PER_128, 0},
                    1};
}

static int64_t depth_of(const factor *matrix) {
    return matrix->weight.shape[matrix->weight.rank - 1];
}

static int64_t stored_row(const factor *matrix, int64_t row) {
    return matrix->first_row + row * matrix->row_step;
}

static bounded *token_of(const aw_tensor *x, int64_t token) {
    bounded *values = calloc((size_t)x->shape[1] + 1, sizeof *values);
    for (int64_t h = 0; values && h < x->shape[1]; h++) {
        values[h].value = view_real(x, token, h);
    }
    return values;
}

/* A value and its tolerance, side by side, since the tests spend most of their time on these sums.
 */
typedef double lanes __attribute__((vector_size(2 * sizeof(double))));

typedef struct dot_sums {
    lanes terms, squares;
} dot_sums;

static inline void add_term(dot_sums *sums, double weight, const bounded *input) {
    const lanes term = weight * (lanes){input->value, input->tolerance};
    sums->terms += term;
    sums->squares += term * term;
}

/* In two chains, since each addition waits for the one before. */
static dot_sums add_terms(dot_sums even, const double *weights, const bounded *inputs,
                          int64_t count) {
    dot_sums odd = {0};
    for (int64_t i = 0; i + 1 < count; i += 2) {
        add_term(&even, weights[i], &inputs[i]);
        add_term(&odd, weights[i + 1], &inputs[i + 1]);
    }
    if (count % 2) {
        add_term(&even, weights[count - 1], &inputs[count - 1]);
    }
    return (dot_sums){even.terms + odd.terms, even.squares + odd.squares};
}

/* One row of a matrix times a vector, whose elements' errors count as independent. */
static bounded dot(const factor *matrix, int64_t row, dot_input inputs) {
    enum { RUN = 128 };
    const bounded *vector = inputs.values;
    const int64_t depth = depth_of(matrix);
    const bool ordered = aw_format_of(matrix->weight.dtype)->ordered;
    const int64_t skipped = ordered ? 0 : matrix->first_scaled_row; /* an order serves any row */
    const int64_t scaled_row = stored_row(matrix, row) - skipped;
    aw_tensor scaled = matrix->weight;
    if (skipped > 0) {
        scaled.data = (char *)scaled.data + skipped * scaled.stride[1];
    }
    if (inputs.rounded && aw_is_fp8(matrix->weight.dtype)) {
        return fp8_dot(inputs.rounded, &scaled, matrix->scales, matrix->matrix, scaled_row,
                       inputs.moves);
    }
    dot_sums sums = {0};
    for (int64_t first = 0; first < depth; first += RUN) {
        const int64_t count = aw_min(RUN, depth - first);
        double weights[RUN];
        weight_values(&scaled, matrix->scales, matrix->matrix, scaled_row, first, count, weights);
        bounded gathered[RUN];
        for (int64_t i = 0; ordered && i < count; i++) {
            gathered[i] = vector[weight_input(&scaled, matrix->scales, matrix->matrix, first + i)];
        }
        sums = add_terms(sums, weights, ordered ? gathered : vector + first, count);
    }
    /* Few errors cannot reach the spread: at worst they add up to sqrt(n) times their root. */
    const double spread = fmin(TOLERANCE_SPREAD, sqrt((double)depth));
    return (bounded){sums.terms[0],
                     spread * sqrt(sums.squares[1]) +
                         tolerance_of_sum(matrix->dtype, depth, sums.terms[0], sums.squares[0])};
}

/* The same, times an optional weight, and plus the row's bias. */
static bounded affine(const factor *matrix, int64_t row, dot_input vector, const bounded *weight) {
    const bounded sum = dot(matrix, row, vector);
    const bounded weighted = weight ? bounded_product(*weight, sum) : sum;
    if (!matrix->bias || !view_is_present(matrix->bias)) {
        return weighted;
    }
    const double bias = view_real(matrix->bias, matrix->matrix, stored_row(matrix, row));
    return bounded_sum(weighted, (bounded){bias, 0});
}

/* SiLU has a tighter bound of its own. */
static bounded activated(const aw_mlp_desc *mlp, bounded v) {
    if (mlp->activation != 0 && mlp->activation != AW_SILU) {
        return reference_activated((int32_t)mlp->activation, v);
    }
    const bounded sloped = mlp->slope == 0 ? v : bounded_product((bounded){mlp->slope, 0}, v);
    return bounded_product(v, bounded_sigmoid(sloped));
}

/* Element i of what down multiplies. */
static bounded activation_of(const expert *self, int64_t i, dot_input x,
                             const bounded *input_weight) {
    const aw_mlp_desc *mlp = self->mlp;
    const bounded u = affine(&self->up, i, x, input_weight);
    if (mlp->ungated) {
        return activated(mlp, u);
    }
    const bounded g = affine(&self->gate, i, x, input_weight);
    const bounded gate = mlp->limit_after
                             ? bounded_clamped(activated(mlp, g), -INFINITY, self->limit)
                             : activated(mlp, bounded_clamped(g, -INFINITY, self->limit));
    const bounded up = bounded_clamped(u, -self->limit, self->limit);
    return bounded_product(
        gate, mlp->up_offset == 0 ? up : bounded_sum(up, (bounded){mlp->up_offset, 0}));
}

static void note_size(token_sum *sum, double size) {
    sum->largest = size > sum->largest ? size : sum->largest;
}

/* y += weight * the expert's output, for one of a token's routes. */
static bool add_expert(const expert *self, const bounded *input_weight, bounded weight,
                       token_sum *sum) {
    const int32_t dtype = self->down.dtype;
    const int64_t width = depth_of(&self->down);
    const bool to_fp8 = sum->x.rounded && aw_is_fp8(self->down.weight.dtype);
    fp8_row row = fp8_row_create(width);
    if (!row.values) {
        return false;
    }
    for (int64_t i = 0; i < width; i++) {
        const bounded activation = activation_of(self, i, sum->x, input_weight);
        row.values[i] = to_fp8 ? activation : bounded_rounded(dtype, activation);
        note_size(sum, to_fp8 ? 0 : fabs(activation.value) + activation.tolerance);
    }
    if (to_fp8) {
        fp8_round_activations(&row, self->rounding);
    }
    fp8_moves moves = {0};
    const dot_input activations = {row.values, to_fp8 ? &row : NULL, &moves};
    bounded *y = sum->y;
    for (int64_t h = 0; h < depth_of(&self->up); h++) {
        const bounded output = affine(&self->down, h, activations, NULL);
        const bounded rounded_first = bounded_product(weight, bounded_rounded(dtype, output));
        const bounded rounded_last = bounded_rounded(dtype, bounded_product(weight, output));
        const double summing = (double)sum->routes * TOLERANCE_ULP * fabs(rounded_last.value);
        y[h].value += rounded_last.value;
        y[h].tolerance += fmax(rounded_first.tolerance, rounded_last.tolerance) + summing;
        if (to_fp8) {
            const double moved = fabs(weight.value) * tolerance_of_moves(moves);
            y[h].tolerance -= moved;
            sum->moves[h].all += moved;
            sum->moves[h].squares +=
                (double)self->repeats * weight.value * weight.value * moves.squares;
        }
        note_size(sum, fabs(output.value) + output.tolerance);
        note_size(sum, fabs(rounded_last.value) + rounded_last.tolerance);
    }
    fp8_row_destroy(&row);
    return true;
}

bool reference_logits(const aw_moe_desc *block, int64_t token, bounded *logits) {
    bounded *x = token_of(view_is_present(&block->router_x) ? &block->router_x : &block->x, token);
    if (!x) {
        return false;
    }
    const factor router = factor_of(block, &block->router, NULL, 0);
    for (int64_t id = 0; id < block->router.shape[0]; id++) {
        logits[id] = dot(&router, id, (dot_input){.values = x});
    }
    free(x);
    return true;
}

int64_t reference_expert_of(const aw_moe_desc *block, int64_t id) {
    const aw_tensor *map = &block->expert_map;
    if (view_is_present(map)) {
        id = id >= 0 && id < map->shape[0]
                 ? aw_load_integer(map->data, map->dtype, id * map->stride[0])
                 : -1;
    }
    return id >= 0 && id < block->gate_up.shape[0] ? id : -1;
}

static bool sum_routes(const aw_moe_desc *block, const int64_t *ids, const bounded *weights,
                       token_sum *sum) {
    const int64_t hidden = block->x.shape[1];
    const aw_mlp_desc *mlp = mlp_of(block);
    const bounded one = {1, 0};
    bounded *y = sum->y;
    bool done = true;
    for (int64_t h = 0; h < hidden; h++) {
        y[h] = (bounded){0, 0};
    }
    for (int64_t j = 0; done && block->down.shape[2] > 0 && j < block->top_k; j++) {
        const int64_t e = reference_expert_of(block, ids[j]);
        if (e >= 0) {
            expert routed = routed_expert(block, e);
            for (int64_t other = 0; other < block->top_k; other++) {
                routed.repeats += reference_expert_of(block, ids[other]) == e;
            }
            done = mlp->weight_on_input ? add_expert(&routed, &weights[j], one, sum)
                                        : add_expert(&routed, NULL, weights[j], sum);
        }
    }
    if (done && view_is_present(&block->shared_down_proj)) {
        const expert shared = shared_expert(block);
        const factor gate = factor_of(block, &block->shared_gate, NULL, 0);
        const bounded weight =
            view_is_present(&block->shared_gate) ? bounded_sigmoid(dot(&gate, 0, sum->x)) : one;
        done = add_expert(&shared, NULL, weight, sum);
    }
    for (int64_t h = 0; h < hidden; h++) {
        y[h].tolerance += sum->moves ? tolerance_of_moves(sum->moves[h]) : 0;
        /* An empty sum is exactly zero. */
        y[h] = y[h].tolerance == 0 ? y[h] : bounded_rounded(block->x.dtype, y[h]);
    }
    return done;
}

/* In fp16, a kernel computes a token again without FP8 if an intermediate overflows. */
static bool cover_the_mending(const aw_moe_desc *block, const int64_t *ids, const bounded *weights,
                              const token_sum *rounded) {
    const int64_t hidden = block->x.shape[1];
    token_sum mended = {.x = {.values = rounded->x.values},
                        .routes = rounded->routes,
                        .y = calloc((size_t)hidden + 1, sizeof(bounded))};
    const bool done = mended.y && sum_routes(block, ids, weights, &mended);
    for (int64_t h = 0; done && h < hidden; h++) {
        bounded *y = &rounded->y[h];
        y->tolerance =
            fmax(y->tolerance, fabs(mended.y[h].value - y->value) + mended.y[h].tolerance);
    }
    free(mended.y);
    return done;
}

bool reference_experts(const aw_moe_desc *block, int64_t token, const int64_t *ids,
                       const bounded *weights, bounded *y) {
    const double largest_fp16 = 65504;
    const aw_fp8_desc *fp8 = block->fp8_activations;
    bounded *x = token_of(&block->x, token);
    fp8_row rounded = fp8_row_create(fp8 ? block->x.shape[1] : 0);
    token_sum sum = {.x = {x, fp8 ? &rounded : NULL, NULL}, .routes = block->top_k + 1, .y = y};
    sum.moves = fp8 ? calloc((size_t)rounded.count + 1, sizeof *sum.moves) : NULL;
    bool done = x && rounded.values && (!fp8 || sum.moves);
    if (done && fp8) {
        memcpy(rounded.values, x, (size_t)rounded.count * sizeof *x);
        fp8_round_inputs(&rounded, fp8_rounding_of_x(fp8));
    }
    done = done && sum_routes(block, ids, weights, &sum);
    if (done && fp8 && block->x.dtype == AW_F16 && sum.largest > largest_fp16) {
        done = cover_the_mending(block, ids, weights, &sum);
    }
    fp8_row_destroy(&rounded);
    free(sum.moves);
    free(x);
    return done;
}
