#include "dispatch/cards.h"

/* gcc 9 takes a member whose fields are given one by one for a partly initialised one. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

/* ---- NVIDIA H100 ---- */

/* The names are members' designators, which cannot stand in parentheses. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define RATES(X, name, start, read, reread, flops)                                                 \
    X(name.start_us, start)                                                                        \
    X(name.read_tb_s, read) X(name.reread_tb_s, reread) X(name.tflop_s, flops)
#define TILE_RATES(X, name, tile, k, flops)                                                        \
    X(name.tile_us, tile) X(name.k_us, k) X(name.tflop_s, flops)
#define INITIALISER(name, value) .name = (value),
/* NOLINTEND(bugprone-macro-parentheses) */

/* X(name, value) for each number that a cost function reads, so that scripts/fit_costs.py can find
 * them. */
/* clang-format off */
#define AW_H100_COSTS(X)                                                                           \
    X(bytes_per_us, 3.1e6)                                                                         \
    /* A joint fit to the times of many shapes of tile in 193 runs on an H100 and an H200, so one  \
     * of them alone means little. The tile that they choose is 1.8% slower than the best. */      \
    X(dense.start_us, 1.01)                                                                        \
    X(dense.unpack_start_us, 0.356)                                                                \
    X(dense.pair_start_us, 0.064)                                                                  \
    X(dense.split_k_start_us, 0.98)                                                                \
    X(dense.wgmma_area_us, 1.3e-3)                                                                 \
    X(dense.unpack_us, 0.0798)                                                                     \
    X(dense.unpack_byte_us, 0.0665)                                                                \
    X(dense.unpack_area_us, 0.769e-3)                                                              \
    X(dense.port_row_us, 0.95e-3)                                                                  \
    X(dense.missing_row_share, 0.486)                                                              \
    X(dense.l2_row_us, 1.08e-5)                                                                    \
    X(dense.multicast_share, 0.986)                                                                \
    X(dense.larger_multicast_share, 0.797)                                                         \
    X(dense.epilogue_us, 0.914)                                                                    \
    X(dense.tma_store_us, 5.32e-5)                                                                 \
    X(dense.general_store_us, 25e-5)                                                               \
    X(dense.split_k_store_us, 27.1e-5)                                                             \
    X(dense.memory_slowness, 1.13)                                                                 \
    X(dense.reread_slowness, 0.099)                                                                \
    /* Breaks ties where memory sets the pace, as in the head, whose turned tiles lose 5%. */      \
    X(dense.turned_slowness, 0.001)                                                                \
    X(rounding.start_us, 4.11)                                                                     \
    X(rounding.elements_per_us, 0.7e6)                                                             \
    /* From fit_costs.py --only stream_gemv, on an H100's times in FP8 and int4. */                \
    X(stream_gemv.quantised_start_us, 1.55)                                                        \
    X(stream_gemv.quantised_token_us, 0.025)                                                       \
    X(stream_gemv.unpack_us, 0.082)                                                                \
    X(stream_gemv.unpack_byte_us, 0.32)                                                            \
    X(stream_gemv.unpack_token_us, 0.019)                                                          \
    X(stream_gemv.unpack_many_us, 0.38)                                                            \
    /* The rest of our kernels were fitted to an H100, unless marked. FP4 takes int4's. */         \
    RATES(X, grouped[AW_NARROW][AW_LOADER_PLAIN], 11, 3.1, 3.5, 300)                               \
    RATES(X, grouped[AW_NARROW][AW_LOADER_FP8], 15, 3.1, 3.5, 280)                                 \
    RATES(X, grouped[AW_NARROW][AW_LOADER_INT4], 14, 3.1, 2.85, 300)                               \
    RATES(X, grouped[AW_NARROW][AW_LOADER_FP4], 14, 3.1, 2.85, 300)                                \
    RATES(X, grouped[AW_WIDE][AW_LOADER_PLAIN], 17, 3.1, 4.0, 520)                                 \
    RATES(X, grouped[AW_WIDE][AW_LOADER_FP8], 17, 3.0, 2.7, 410)                                   \
    RATES(X, grouped[AW_WIDE][AW_LOADER_INT4], 17, 2.9, 2.14, 420)                                 \
    RATES(X, grouped[AW_WIDE][AW_LOADER_FP4], 17, 2.9, 2.14, 420)                                  \
    RATES(X, grouped_w8a8, 19, 3.0, 3.0, 800)                                                      \
    X(shared_expert_apart_us, 10)                                                                  \
    X(stream_gemv.start_us, 1.2)                                                                   \
    X(stream_gemv.ramp_us, 0.5)                                                                    \
    X(stream_gemv.token_slowness, 0.006)                                                           \
    X(stream_gemv.many_us, 0.82)                                                                   \
    X(stream_gemv.small_millions, 10)                                                              \
    X(stream_gemv.round_us, 1.05)                                                                  \
    X(stream_gemv.many_round_us, 1.6)                                                              \
    X(stream_moe.start_us[AW_LOADER_PLAIN], 5)                                                     \
    X(stream_moe.start_us[AW_LOADER_FP8], 6)                                                       \
    X(stream_moe.start_us[AW_LOADER_INT4], 6)                                                      \
    X(stream_moe.start_us[AW_LOADER_FP4], 6)                                                       \
    X(stream_moe.read_tb_s[AW_LOADER_PLAIN], 3.1)                                                  \
    X(stream_moe.read_tb_s[AW_LOADER_FP8], 2.85)                                                   \
    X(stream_moe.read_tb_s[AW_LOADER_INT4], 2.3)                                                   \
    X(stream_moe.read_tb_s[AW_LOADER_FP4], 2.3)                                                    \
    X(stream_moe.tflop_s, 40)                                                                      \
    X(lone.linear_start_us, 1)                                                                     \
    X(lone.experts_start_us[AW_LOADER_PLAIN], 4.2)                                                 \
    X(lone.experts_start_us[AW_LOADER_FP8], 7)                                                     \
    X(lone.experts_start_us[AW_LOADER_INT4], 4.2)                                                  \
    X(lone.experts_start_us[AW_LOADER_FP4], 4.2)                                                   \
    X(lone.block_start_us, 2.5)                                                                    \
    X(lone.processor_bytes_per_cycle, 17)                                                          \
    X(lone.read_tb_s, 3.1)                                                                         \
    X(block_bytes_per_us, 5e4)                                                                     \
    X(gemv.start_us, 2.2)                                                                          \
    X(gemv.wave_us, 0.6)                                                                           \
    X(gemv.round_us, 0.6)                                                                          \
    X(gemv.bytes_per_us[0], 3.0e6)                                                                 \
    X(gemv.bytes_per_us[1], 2.0e6)                                                                 \
    X(gemv.unpack_bytes, 0.25) /* a guess, from its instructions */                                \
    X(gemv.direct_shifted_slowness, 1.5)                                                           \
    X(gemv.direct_scalar_slowness, 4)                                                              \
    X(gemv.direct_strided_slowness, 16)                                                            \
    X(gemv.columns_start_us, 1.8)                                                                  \
    X(gemv.columns_scalar_slowness, 4)                                                             \
    X(gemv.columns_strided_slowness, 20)                                                           \
    X(tiled.start_us, 1.5)                                                                         \
    X(tiled.memory_slowness, 1.2)                                                                  \
    X(tiled.scalar_slowness, 4)                                                                    \
    X(tiled.unpacking_slowness, 1.3) /* between int4's 1.1 and FP8's 1.6 */                        \
    TILE_RATES(X, tiled.small, 3, 0.008, 290)                                                      \
    TILE_RATES(X, tiled.small_fma, 3, 0.08, 29)                                                    \
    TILE_RATES(X, tiled.large, 6, 0.0175, 480)                                                     \
    TILE_RATES(X, tiled.simt, 4, 0.11, 42)                                                         \
    X(tiled.grouped_start_us, 12)                                                                  \
    X(tiled.grouped_read_tb_s, 2.9)                                                                \
    RATES(X, tiled.moe_small, 22, 2.85, 3.6, 200)                                                  \
    RATES(X, tiled.moe_large, 60, 2.5, 2.8, 280)                                                   \
    X(tiled.moe_fma_tflop_s, 25)                                                                   \
    X(tiled.moe_unpacking_tb_s, 1.4)                                                               \
    RATES(X, decode[AW_LOADER_PLAIN], 6, 2.9, 5.5, 10)                                             \
    RATES(X, decode[AW_LOADER_FP8], 7.3, 2.65, 2.65, 5)                                            \
    RATES(X, decode[AW_LOADER_INT4], 6.3, 2.0, 2.0, 7)                                             \
    RATES(X, decode[AW_LOADER_FP4], 6.3, 2.0, 2.0, 7)                                              \
    X(pack.start_us, 2.0)                                                                          \
    X(pack.bytes_per_us, 1.3e6)                                                                    \
    X(route.start_us, 2.0)                                                                         \
    X(route.tokens_per_us, 32)                                                                     \
    /* cuBLAS 13.1 at its best, so that our kernels are chosen only where they clearly win. */     \
    X(blas.start_us, 3.2)                                                                          \
    X(blas.k_per_us, 800)                                                                          \
    X(blas.split_k_from, 4096)                                                                     \
    X(blas.read_tb_s, 3.1)                                                                         \
    X(blas.half_tflop_s, 820)                                                                      \
    X(blas.unaligned_tflop_s, 115)                                                                 \
    X(blas.tf32_tflop_s, 350)                                                                      \
    X(blas.fp32_tflop_s, 51)
/* clang-format on */

/* NVIDIA's other cards are taken to rank the kernels as an H100 does. */
AW_FITTED aw_h100_table aw_h100 =
    {.factors = {.start = 1, .memory = 1, .processor = 1, .arithmetic = 1, .blocks = 2},
     .processors = 132,
     .processor_bytes_per_cycle = 13,
     /* An H200 reads 2430, and an H100 1690. Nothing else sets the two apart here. */
     .h200_like_bytes_per_cycle = 2200,
     /* From a joint search on an H100, over a decoded token's layers in each format. Those for 16
      * bits, and byte_unpacking, were also fitted on an H200. */
     .pacing = {.linear_lead = 4,
                .gate_up_lead = {8, 5},
                .longest_linear = 8,
                .longest_down = 3,
                .linear_late_warps = 1,
                .prefetch_late_warps = 3,
                .gate_up_early_warps = {1, 2},
                .down_early_eighths = 7,
                .linear_late_gap = 4,
                .routed_gap = {3, 6},
                .down_late_gap = 2,
                .inputs_first = 400,
                .given_plan = 4000,
                .routed_plan = 5200,
                .byte_unpacking = 5000,
                .down_ahead = 8000},
     /* From searches on an H100 and an H200, over whole tokens, shards and single calls. A linear
      * layer's lead has the margin that stream/pacing.c explains: with 4000 cycles a bf16 token is
      * 1% faster, but a chain of like layers up to 35% slower. */
     .lone_pacing =
         {.paces = {[AW_LONE_LINEAR] = {{2800, 7000, 1, .prefetches = 2, .short_cycles = 8000},
                                        {4000, 10000, 2},
                                        {2000, 5000, 2, .prefetches = 2}},
                    [AW_LONE_ROUTER] = {{4000, 0, 2, .prefetches = 1, .short_cycles = 60000}},
                    [AW_LONE_GATE_UP] = {{5500, 8500, 1}, {8000, 5500, 2}, {5500, 9500, 2}},
                    [AW_LONE_DOWN] = {{2800, 3500, 1}, {5500, 2300, 1}, {2800, 6000, 1}}},
          .longest_cycles = 60000},
     AW_H100_COSTS(INITIALISER)};

/* ---- Iluvatar BI-V100: all from timings that others have published ---- */

const aw_bi_v100_table aw_bi_v100 = {
    /* 6.2 us a launch, 0.58 TB/s, and 16 multiprocessors with four times the registers, on which
     * the vendor's library reaches 40 TFLOP/s. */
    .factors =
        {.start = 4, .memory = 6, .processor = 1.8, .arithmetic = 1.8 * 132 / 16, .blocks = 8},
    /* The timings cover one row and 256 rows or more, in 16 bits. */
    .blas = {.launch_us = 6.2,
             .tflop_s = 33,
             .read_tb_s = 0.38,
             .guessed_tflop_s = 8, /* a quarter, for want of a timing */
             .few_rows = 128,
             .slow_k_per_us = 17,
             .slow_read_tb_s = 0.09,
             .slow_bf16_read_tb_s = 0.03}};

/* ---- A CPU's core ---- */

/* The rates are a Sapphire Rapids core's, on which the bf16 instructions do not pay. */
const aw_cpu_table aw_cpu_core = {.plain = 1e4,
                                  .avx2 = 4e4,
                                  .avx512 = 6e4,
                                  .avx512_bf16 = 4.2e4,
                                  .quick_bf16_gain = 2,
                                  .read_as_tokens = 4};
