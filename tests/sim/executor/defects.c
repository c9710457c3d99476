#include "defects.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

sim_defect sim_card_defect;

bool defects_read(char message[SIM_MESSAGE_BYTES]) {
    static const char *const names[SIM_DEFECT_COUNT] = {
        [SIM_SOUND] = "",
        [SIM_FACTOR_LAYOUT] = "factor_layout",
        [SIM_BF16_SUM_LAYOUT] = "bf16_sum_layout",
        [SIM_NARROW_SUMS] = "narrow_sums",
        [SIM_NARROW_SHUFFLES] = "narrow_shuffles",
    };
    const char *wanted = getenv("ANYWARP_SIM_DEFECT");
    for (int i = 0; i < SIM_DEFECT_COUNT; i++) {
        if (strcmp(wanted ? wanted : "", names[i]) == 0) {
            sim_card_defect = (sim_defect)i;
            return true;
        }
    }
    snprintf(message, SIM_MESSAGE_BYTES, "ANYWARP_SIM_DEFECT names no defect: %s", wanted);
    return false;
}
