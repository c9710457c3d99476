/* Defines the aw_loops named LOOPS. The file that includes this has defined:
 *
 *   vector, of LANES floats, and how many REGISTERS hold one; a quad of four
 *   DOT_ROWS                 the inputs whose sums fit the registers, in dots.h
 *   TILE_ROWS, NARROW_ROWS   likewise, beside PANEL_VECTORS of features, and while widening those
 *   MOST_FOR_DOTS            the inputs beyond which turning the weights costs less than it saves
 *   NEAR_BYTES               how far ahead to fetch weights that meet few inputs
 *   multiply_add             of words
 *   widen, narrow            LANES elements of a 16-bit type
 *   shift_bytes              the low or the high signed byte of each pair, as 16 bits
 *   larger_bytes             of each two, unsigned
 *   load_once                a vector that two instructions will use
 *   load_to_all              one word, to every lane
 *   load_quads               16 bytes from each of LANES / 4 addresses, which come in pairs
 *   zip                      interleaves elements within each 16 bytes, or else whole quads
 *   sum_quads                adds up a vector's quads, by halves
 *   unpack_bf16              only with UNPACKS_BF16: a quicker widening, in another order
 *   SUMS_NUMBERS             where numbers.h is quicker than panels.h
 *   int4_table, look_up_int4 only with LOOKS_UP_INT4: each q - z, and those of a unit
 *   GENERAL_LOOPS            only where a word is two bf16 terms */
#include "cpu/loops/chains.h"
#include "cpu/loops/columns.h"
#include "cpu/loops/dots.h"
#include "cpu/loops/rows.h"
#ifndef GENERAL_LOOPS
#include "cpu/loops/panels.h"
#endif
#ifdef SUMS_NUMBERS
#include "cpu/loops/numbers.h"
#endif

static int64_t spin(int64_t rounds) {
    enum { CHAINS = PANEL_VECTORS * TILE_ROWS };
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

const aw_loops LOOPS = {
    .word_terms = WORD_TERMS,
    .most_for_dots = MOST_FOR_DOTS,
#ifdef GENERAL_LOOPS
    .general = &GENERAL_LOOPS,
#else
    .panels = {stage_for_panels, panels, AW_STREAMED_WORDS},
#endif
#ifdef SUMS_NUMBERS
    .byte_numbers = {stage_for_bytes, byte_numbers, NUMBERS_WORDS},
#endif
#ifdef LOOKS_UP_INT4
    .int4_numbers = {stage_for_int4, int4_numbers, NUMBERS_WORDS},
#endif
    .dots = {stage_streamed, dots, AW_STREAMED_WORDS},
    .columns = {stage_streamed, columns, AW_STREAMED_WORDS},
    .chains = {stage_for_chains, chains, AW_PIECE_WORDS},
    .short_columns = {stage_streamed, short_columns, AW_STREAMED_WORDS},
    .short_chains = {stage_for_short_chains, short_chains, AW_SHORT_TERMS / WORD_TERMS},
    .stage = stage,
    .swiglu = swiglu,
    .store = store,
    .spin = spin};
