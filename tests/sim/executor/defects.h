/* Ways in which a real BI-V100 might differ from what is known of it. ANYWARP_SIM_DEFECT names one.
 */
#ifndef TESTS_SIM_DEFECTS_H
#define TESTS_SIM_DEFECTS_H

#include "executor.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum sim_defect {
    SIM_SOUND,
    SIM_FACTOR_LAYOUT,   /* both factors of the matrix instruction have the layout of its sums */
    SIM_BF16_SUM_LAYOUT, /* for bf16 alone, its sums are transposed */
    SIM_NARROW_SUMS,     /* it cuts its sums to the 11 bits of fp16 */
    SIM_NARROW_SHUFFLES, /* a shuffle stays within 32 lanes */
    SIM_DEFECT_COUNT
} sim_defect;

extern sim_defect sim_card_defect;

/* Before each launch. False with a message if the name is unknown. */
bool defects_read(char message[SIM_MESSAGE_BYTES]);

#ifdef __cplusplus
}
#endif

#endif
