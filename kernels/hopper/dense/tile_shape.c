/* Each legal tile is given an estimated time, in microseconds, and the lowest wins. */
#include "hopper/dense/tile_shape.h"

#include "core/product.h"
#include "core/sizes.h"
#include "core/weights.h"
#include "dispatch/cost.h"
#include "hopper/dense/args.h"

#include <math.h>
#include <string.h>

typedef struct search {
    const aw_device_props *props;
    const aw_product *product;
    bool quick_store, scaled, rounds, turned;
    double k_chunks, memory_us;
    aw_dense_shape best;
} search;

static int64_t tile_count(const aw_product *p, int consumers, int tile_m) {
    return p->batch * aw_ceil_div(p->m, tile_m) * aw_ceil_div(p->n, (int64_t)consumers * 64);
}

/* A cluster lies within a group of 16 or 18 multiprocessors, and some groups are smaller. */
static int clusters_at_once(const aw_device_props *props, int blocks) {
    return (int)aw_max(blocks <= 2 ? props->processors / blocks
                                   : (props->processors - 12) / 16 * (16 / blocks),
                       1);
}

/* A smooth maximum: two limits that are near each other cost more than either. */
static double eighth_power(double value) {
    const double square = value * value;
    return square * square * (square * square);
}

static double eighth_root(double value) { return sqrt(sqrt(sqrt(value))); }

static double estimate(const search *s, aw_dense_shape shape) {
    const aw_product *p = s->product;
    const aw_dense_costs *c = &aw_h100.dense;
    const int cluster = shape.paired ? 2 : shape.split_k;
    const bool split = shape.split_k > 1;
    const double tile_n = 64.0 * shape.consumers;
    const double m_tiles = ceil((double)p->m / shape.tile_m);
    const double n_tiles = ceil((double)p->n / tile_n / (1 + shape.paired));
    const double tiles = (double)p->batch * m_tiles * n_tiles;
    const double waves = ceil(tiles / clusters_at_once(s->props, cluster));
    const double busy = tiles / waves * cluster;
    const double missing_m = m_tiles > 1 ? m_tiles * shape.tile_m - (double)p->m : 0;

    /* A chunk of K waits for the tensor cores, the multiprocessor's port or L2. */
    const double area = shape.consumers * shape.tile_m;
    const double bytes = aw_bytes_per_weight(p->w.dtype);
    const double tensor = s->scaled ? c->unpack_us + c->unpack_byte_us * bytes * shape.consumers +
                                          c->unpack_area_us * area
                                    : c->wgmma_area_us * area;
    const double weights = s->scaled ? tile_n * bytes / 2 : tile_n; /* as whole rows */
    const double port =
        c->port_row_us * (weights + shape.tile_m + c->missing_row_share * missing_m);
    /* In one wave, multicast gains most on the larger factor, whose rows few other blocks read. */
    const double shared =
        waves == 1 && p->m > p->n ? c->larger_multicast_share : c->multicast_share;
    const double cache =
        c->l2_row_us * busy * (weights + shape.tile_m * (shape.paired ? shared : 1));
    const double step =
        eighth_root(eighth_power(tensor) + eighth_power(port) + eighth_power(cache));
    const double store_us =
        split ? c->split_k_store_us : (s->quick_store ? c->tma_store_us : c->general_store_us);
    const double epilogue = c->epilogue_us + store_us * tile_n * shape.tile_m;
    const double work = waves * (ceil(s->k_chunks / shape.split_k) * step + epilogue);
    /* A batch's matrices are small, and their tiles are read together. */
    const bool rereads = p->batch == 1 && (s->turned ? n_tiles : m_tiles) > 1;
    const double memory = s->memory_us * (c->memory_slowness + c->reread_slowness * rereads +
                                          c->turned_slowness * s->turned) +
                          (waves > 2 ? c->epilogue_us : epilogue);
    return c->start_us + c->unpack_start_us * s->scaled + c->pair_start_us * shape.paired +
           c->split_k_start_us * split + eighth_root(eighth_power(work) + eighth_power(memory));
}

/* As many as leave five stages, which memory's latency needs. */
static int chunks_for(const search *s, aw_dense_shape shape) {
    const int chunk_bytes = shape.consumers * AW_BOX_BYTES + shape.tile_m * AW_CHUNK_BYTES;
    int chunks = 4;
    while (chunks > 1 && (5 * chunks * chunk_bytes > AW_PIPELINE_BYTES(s->turned) ||
                          2 * chunks * shape.split_k > s->k_chunks)) {
        chunks /= 2;
    }
    return chunks;
}

static void consider(search *s, aw_dense_shape shape) {
    shape.chunks = s->scaled   ? AW_RECORD_COLUMNS / AW_CHUNK_COLUMNS
                   : s->rounds ? 1
                               : chunks_for(s, shape);
    shape.turned = s->turned;
    shape.rounds = s->rounds;
    /* No part of split-K may be empty. */
    const double stages = ceil(s->k_chunks / shape.chunks);
    shape.split_k = (int)ceil(stages / ceil(stages / shape.split_k));
    shape.us = estimate(s, shape);
    if (s->best.tile_m == 0 || shape.us < s->best.us) {
        s->best = shape;
    }
}

/* Splits K in two, and into as many more parts as fit the card at once. */
static void consider_splits(search *s, aw_dense_shape shape) {
    const int64_t tiles = tile_count(s->product, shape.consumers, shape.tile_m);
    shape.split_k = 2;
    do {
        consider(s, shape);
        shape.split_k *= 2;
    } while (shape.split_k <= AW_DENSE_MAX_SPLIT_K &&
             tiles <= clusters_at_once(s->props, shape.split_k));
}

/* As the main loops have instructions. W8A8's boxes must each lie within a block of scales. */
static int next_tile_m(const search *s, int tile_m, int step) {
    if (s->rounds) {
        return 2 * tile_m;
    }
    return tile_m + (s->scaled && tile_m > step ? 2 * step : step);
}

static void consider_tiles(search *s, aw_dense_mode mode, int step) {
    int64_t fewest_tiles = INT64_MAX;
    for (int tile_m = step; tile_m <= (s->scaled ? AW_SCALED_DENSE_TILE_M : AW_DENSE_TILE_M);
         tile_m = next_tile_m(s, tile_m, step)) {
        const int64_t tiles = aw_ceil_div(s->product->m, tile_m);
        if (tiles == fewest_tiles) {
            continue; /* a smaller tile_m covers M in as few */
        }
        fewest_tiles = tiles;
        /* A lone consumer cannot hide its unpacking. */
        const bool needs_two = mode == AW_DENSE_128 || (mode == AW_DENSE_PAIR && s->scaled);
        for (int consumers = 1 + needs_two; consumers <= 2 - (mode == AW_DENSE_64); consumers++) {
            const aw_dense_shape shape = {.consumers = consumers,
                                          .tile_m = tile_m,
                                          .split_k = 1,
                                          .paired = mode == AW_DENSE_PAIR};
            (mode == AW_DENSE_SPLIT ? consider_splits : consider)(s, shape);
        }
    }
}

static aw_dense_shape search_shapes(const aw_device_props *props, const aw_product *product,
                                    aw_dense_mode mode, aw_dense_form form) {
    search s = {.props = props,
                .product = product,
                .quick_store = form.quick_store,
                .scaled = AW_IS_QUANTISED(product->w.dtype) && !form.rounds,
                .rounds = form.rounds,
                .k_chunks =
                    (double)aw_ceil_div(product->k, form.rounds ? AW_FP8_BLOCK : AW_CHUNK_COLUMNS),
                .memory_us = aw_own_memory_us(props, product)};
    if (!form.rounds) {
        consider_tiles(&s, mode, form.input_mn_major ? 64 : 16);
    }
    /* Turned, 16 tokens would be padded to 64. */
    if ((form.rounds || (form.turns && product->m > 16)) && mode != AW_DENSE_SPLIT) {
        const aw_product turned = aw_transposed_product(product);
        s.product = &turned;
        s.turned = true;
        consider_tiles(&s, mode, form.rounds ? 64 : 16);
    }
    return s.best;
}

/* A search takes microseconds and a call needs several, so each thread remembers its latest. */
aw_dense_shape aw_choose_dense_shape(const aw_device_props *props, const aw_product *product,
                                     aw_dense_mode mode, aw_dense_form form) {
    enum { BUCKET_BITS = 8, KEY_WORDS = 7 };
    static _Thread_local struct {
        int64_t key[KEY_WORDS];
        aw_dense_shape shape;
    } known[1 << BUCKET_BITS];
    /* All that the search reads. m is never 0, so an empty bucket matches nothing. */
    const int64_t key[KEY_WORDS] = {product->batch,
                                    product->m,
                                    product->n,
                                    product->k,
                                    (int64_t)fmin(aw_product_bytes(product), 0x1p62),
                                    (int64_t)props->processors << 32 | props->bytes_per_cycle,
                                    64 * product->w.dtype + 16 * mode + 8 * form.rounds +
                                        4 * form.turns + 2 * form.input_mn_major +
                                        form.quick_store};
    uint64_t hash = 0;
    for (int i = 0; i < KEY_WORDS; i++) {
        hash = (hash + (uint64_t)key[i]) * UINT64_C(0x9E3779B97F4A7C15);
    }
    const uint64_t bucket = hash >> (64 - BUCKET_BITS);
    if (memcmp(known[bucket].key, key, sizeof key) != 0) {
        memcpy(known[bucket].key, key, sizeof key);
        known[bucket].shape = search_shapes(props, product, mode, form);
    }
    return known[bucket].shape;
}
