/* The numbers that were fitted to a card: those of the kernels' cost functions, and those that pace
 * the streaming kernels. cards.c has their values and sources. A cost decides which kernel and tile
 * run, and so can change a result's last bits. Pacing cannot.
 *
 * A name that ends in _us is in microseconds, and `slowness` is a multiple of the usual time. The
 * code named beside each group gives its numbers their exact meaning. */
#ifndef AW_DISPATCH_CARDS_H
#define AW_DISPATCH_CARDS_H

#include "core/layouts.h"

/* How a GPU kernel reads weights. A kernel's aw_caps keeps out the formats that it has no loader
 * for. Should one get through, its figures are zeros, not those of another format. */
typedef enum aw_loader {
    AW_LOADER_PLAIN,
    AW_LOADER_FP8,
    AW_LOADER_INT4,
    AW_LOADER_FP4,
    AW_NO_LOADER,
    AW_LOADER_COUNT
} aw_loader;

static inline aw_loader aw_loader_of(aw_dtype weights) {
    switch (weights) {
    case AW_F32:
    case AW_F16:
    case AW_BF16:
        return AW_LOADER_PLAIN;
    case AW_F8_E4M3:
    case AW_INT8_CHANNEL:
        return AW_LOADER_FP8;
    case AW_MXFP4:
    case AW_NVFP4:
        return AW_LOADER_FP4;
    default:
        return AW_IS_INT4(weights) ? AW_LOADER_INT4 : AW_NO_LOADER;
    }
}

/* Of the Hopper grouped kernel. The first is bound by reading the weights, and the second by
 * arithmetic. */
typedef enum aw_tile_size { AW_NARROW, AW_WIDE, AW_TILE_SIZES } aw_tile_size;

/* Of a kernel that works in tiles of one expert's or group's rows: aw_cost_of_tiles. */
typedef struct aw_rates {
    double start_us;    /* launches, ramp and tail */
    double read_tb_s;   /* of weights from memory */
    double reread_tb_s; /* of weights, counted once for each tile that reads them */
    double tflop_s;
} aw_rates;

/* Of a portable dense GEMM: aw_tiles_cost. */
typedef struct aw_tile_rates {
    double tile_us; /* its start and its epilogue */
    double k_us;    /* for each unit of K, in a block that has its multiprocessor to itself */
    double tflop_s; /* of a full card */
} aw_tile_rates;

/* How a card compares with an H100. */
typedef struct aw_card_factors {
    double start, memory; /* the times of a launch and of a byte, as multiples */
    double processor;     /* likewise, of one multiprocessor's arithmetic */
    double arithmetic;    /* and of the whole card's */
    double blocks;        /* of the GEMV kernels, that a multiprocessor holds */
} aw_card_factors;

/* kernels/hopper/dense/tile_shape.c */
typedef struct aw_dense_costs {
    double start_us, unpack_start_us, pair_start_us, split_k_start_us;
    /* For a chunk of K. An area is a block's consumers times tile_m. */
    double wgmma_area_us, unpack_us, unpack_byte_us, unpack_area_us;
    double port_row_us, missing_row_share; /* into one multiprocessor; of a row past M's end */
    double l2_row_us, multicast_share;     /* for each busy block; of a row that a pair shares */
    double larger_multicast_share;
    /* For a tile, and then for each of its elements. */
    double epilogue_us, tma_store_us, general_store_us, split_k_store_us;
    double memory_slowness, reread_slowness; /* the second is added if clusters share weights */
    double turned_slowness;
} aw_dense_costs;

/* kernels/hopper/stream/gemv.c. "Many" is an M above 8, and a token's figure is added M times. */
typedef struct aw_stream_gemv_costs {
    double start_us, ramp_us;
    double token_slowness, many_us; /* the second for a million weights */
    double small_millions;          /* of weights, up to which many_us does not count */
    double round_us, many_round_us;
    double quantised_start_us, quantised_token_us;
    /* For a million quantised weights. */
    double unpack_us, unpack_byte_us, unpack_token_us, unpack_many_us;
} aw_stream_gemv_costs;

/* kernels/hopper/stream/pacing.c. Pairs are for 16-bit weights, and then for quantised ones. */
typedef struct aw_pacing_numbers {
    /* What is left to read when the next kernel may start, in stages for every warp on the card.
     * Gate-up's is long because down has a plan to make, which is slow while memory is busy. */
    int linear_lead;
    int gate_up_lead[2];
    int longest_linear; /* that defers the next kernel, in the same unit */
    int longest_down;   /* likewise, in pieces of work for each warp */
    /* Warps that may fetch before the previous kernel has ended. */
    int linear_late_warps;   /* that may not */
    int prefetch_late_warps; /* likewise, if 16-bit weights are only prefetched; from an H200 */
    int gate_up_early_warps[2];
    int down_early_eighths; /* of its warps */
    /* Gaps between warps, in eighths of the time of their fetches. */
    int linear_late_gap, routed_gap[2], down_late_gap;
    /* Cycles. */
    int inputs_first;            /* late fetches let the early warps' inputs go ahead of them */
    int given_plan, routed_plan; /* from gate-up's wait until its weights flow */
    int byte_unpacking;          /* by which gate-up outlasts its reads of FP8 or int8 */
    int down_ahead; /* down's launch, and the end of gate-up's reads that its own overlap */
} aw_pacing_numbers;

typedef enum aw_lone_kind {
    AW_LONE_LINEAR,
    AW_LONE_ROUTER,
    AW_LONE_GATE_UP,
    AW_LONE_DOWN,
    AW_LONE_KINDS
} aw_lone_kind;

/* kernels/hopper/lone/launch.c. Cycles are those that memory takes over some weights. */
typedef struct aw_lone_pace {
    int in_flight_cycles;
    int lead_cycles; /* that are left to fetch when the next kernel may start */
    int run_groups;
    int prefetches;   /* stages, of weights that are not marked constant */
    int short_cycles; /* up to which a kernel lets the next start at once */
} aw_lone_pace;

typedef struct aw_lone_pacing {
    aw_lone_pace paces[AW_LONE_KINDS][3]; /* for weights of 16, 8 and 4 bits */
    int longest_cycles;                   /* of a kernel that defers the next */
} aw_lone_pacing;

/* aw_gemv_cost, and the two launchers that call it. Pairs are for M = 1, and then for more. */
typedef struct aw_gemv_costs {
    double start_us, wave_us, round_us;
    double bytes_per_us[2];
    double unpack_bytes; /* that take as long to read as a quantised weight to unpack */
    double direct_shifted_slowness, direct_scalar_slowness, direct_strided_slowness;
    double columns_start_us, columns_scalar_slowness, columns_strided_slowness;
} aw_gemv_costs;

/* aw_tiles_cost, and the launchers in kernels/portable/tiled and simt. */
typedef struct aw_tiled_costs {
    double start_us, memory_slowness;
    double scalar_slowness, unpacking_slowness;
    aw_tile_rates small, small_fma, large, simt;
    double grouped_start_us, grouped_read_tb_s;
    aw_rates moe_small, moe_large;
    double moe_fma_tflop_s, moe_unpacking_tb_s;
} aw_tiled_costs;

typedef struct aw_h100_table {
    aw_card_factors factors;
    int processors;
    int processor_bytes_per_cycle; /* of memory, where the driver does not say */
    int h200_like_bytes_per_cycle; /* of a card, from which TMA fetches in shorter pieces */
    double bytes_per_us;           /* of memory */

    /* The Hopper kernels. */
    aw_dense_costs dense;
    aw_rates grouped[AW_TILE_SIZES][AW_LOADER_COUNT];
    aw_rates grouped_w8a8;
    double shared_expert_apart_us;
    struct {
        double start_us, elements_per_us;
    } rounding; /* of x to FP8 */
    aw_stream_gemv_costs stream_gemv;
    struct {
        double start_us[AW_LOADER_COUNT], read_tb_s[AW_LOADER_COUNT], tflop_s;
    } stream_moe;
    aw_pacing_numbers pacing;
    struct {
        double linear_start_us, experts_start_us[AW_LOADER_COUNT], block_start_us, read_tb_s;
        double processor_bytes_per_cycle;
    } lone;
    aw_lone_pacing lone_pacing;
    double block_bytes_per_us; /* that one block of a decode kernel can read */

    /* The portable kernels. */
    aw_gemv_costs gemv;
    aw_tiled_costs tiled;
    aw_rates decode[AW_LOADER_COUNT];
    struct {
        double start_us, bytes_per_us;
    } pack;
    struct {
        double start_us, tokens_per_us; /* of one multiprocessor */
    } route;

    /* src/vendor/cost.c */
    struct {
        double start_us;
        double k_per_us, split_k_from; /* however small the output, until it uses split-K */
        double read_tb_s;
        double half_tflop_s, unaligned_tflop_s, tf32_tflop_s, fp32_tflop_s;
    } blas;
} aw_h100_table;

typedef struct aw_bi_v100_table {
    aw_card_factors factors; /* our kernels' costs are an H100's, scaled by these */
    struct {
        double launch_us, tflop_s, read_tb_s;
        double guessed_tflop_s; /* in fp32 or unaligned */
        /* For less than a tile of rows, where the larger operand is K-major. */
        int few_rows;
        double slow_k_per_us, slow_read_tb_s, slow_bf16_read_tb_s;
    } blas;
} aw_bi_v100_table;

/* src/cpu/kernels.c */
typedef struct aw_cpu_table {
    double plain, avx2, avx512, avx512_bf16; /* multiply-adds that a thread does in a microsecond */
    double quick_bf16_gain;                  /* with AW_CPU_QUICK_BF16 */
    int read_as_tokens; /* reading a weight costs as much as multiplying it by so many inputs */
} aw_cpu_table;

/* Only scripts/cost_model.c, which is no part of the library, defines this, to try other values. */
#ifndef AW_FITTED
#define AW_FITTED const
#endif

extern AW_FITTED aw_h100_table aw_h100;
extern const aw_bi_v100_table aw_bi_v100;
extern const aw_cpu_table aw_cpu_core;

#endif
