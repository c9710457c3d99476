/* Defines the aw_loops named LOOPS. The file that includes this has defined:
 *
 *   vector, of LANES floats, and how many REGISTERS hold one
 *   DOT_ROWS, PANEL_ROWS     the inputs whose sums fit the registers, in dots.h and panels.h
 *   NEAR_BYTES               how far ahead to fetch weights that meet few inputs
 *   multiply_add             of words
 *   widen, narrow            LANES elements of a 16-bit type
 *   split_f16                the two halves of each word, as floats
 *   extend_bytes             2 LANES signed bytes, to 16 bits each
 *   load_int4, widen_int4    a unit, and one vector of its q - z, given the zero_point_of z
 *   widen_fp4                the numbers of a unit
 *   split_fp4                the numbers of each word's eight nibbles
 *   load_to_all              one float, to every lane
 *   load_quads               16 bytes from each of LANES / 4 addresses, which come in pairs
 *   interleave, pair_up      steps of a transposition, within each 16 bytes
 *   sum_quads                adds up a vector's runs of four lanes, to a quad
 *   unpack_bf16              only with UNPACKS_BF16: a quicker widening, in another order
 *   order_as_fp4             only with REORDERS_FP4: puts 2 LANES terms in widen_fp4's order
 *   GENERAL_LOOPS            only where a word is two bf16 terms */
#include "cpu/loops/dots.h"
#include "cpu/loops/panels.h"
#include "cpu/loops/rows.h"
#ifndef GENERAL_LOOPS
#include "cpu/loops/columns.h"
#endif

static int64_t spin(int64_t rounds) {
    enum { CHAINS = 2 * PANEL_ROWS };
    static const volatile float seed = 0.5F;
    const vector factor = broadcast(seed);
    vector sums[CHAINS];
    UNROLLED for (int i = 0; i < CHAINS; i++) { sums[i] = broadcast(seed); }
    for (int64_t round = 0; round < rounds; round++) {
        UNROLLED for (int i = 0; i < CHAINS; i++) {
            sums[i] = multiply_add(sums[i], factor, factor);
        }
    }
    vector total = {0};
    UNROLLED for (int i = 0; i < CHAINS; i++) { total += sums[i]; }
    /* The count depends on the sums, so that the compiler must compute them. */
    return total[0] + total[LANES - 1] > 0 ? rounds * CHAINS * LANES * WORD_TERMS * 2 : 0;
}

const aw_loops LOOPS = {.word_terms = WORD_TERMS,
#ifdef GENERAL_LOOPS
                        .general = &GENERAL_LOOPS,
#else
                        .columns = columns,
#endif
                        .stage = stage,
                        .stage_for_dots = stage_for_dots,
                        .stage_for_fp4_dots = stage_for_fp4_dots,
                        .dots = dots,
                        .panels = panels,
                        .swiglu = swiglu,
                        .store = store,
                        .spin = spin};
