#include "overflow.h"

#include "check/reference/view.h"

/* A row of weights that reads only x's first column. */
static void set_lone_weight(const aw_tensor *matrix, int64_t row, float weight) {
    for (int64_t column = 0; column < matrix->shape[1]; column++) {
        view_set_real(matrix, row, column, column == 0 ? weight : 0);
    }
}

void make_overflow(trial *call) {
    const float large = 352;
    const test_case *spec = &call->spec;
    operand *operands = call->operands;
    const aw_tensor *x = &operands[ROLE_X].before;
    for (int64_t t = 0; t < spec->tokens; t++) {
        const float size = t % 3 == 1 ? 1 : large;
        for (int64_t column = 0; column < spec->hidden; column++) {
            view_set_real(x, t, column, size * (column == 0 ? 1 : view_real(x, t, column)));
        }
        for (int64_t j = 0; spec->op == AW_OP_EXPERTS && j < spec->top_k; j++) {
            const aw_tensor *weights = &operands[ROLE_WEIGHTS].before;
            view_set_real(weights, t, j, view_real(weights, t, j) / 256);
        }
    }
    if (spec->op == AW_OP_MOE) {
        for (int64_t id = 0; id < case_global_experts(spec); id++) {
            set_lone_weight(&operands[ROLE_ROUTER].before, id, (float)(id * 7 % 11) / 4096);
        }
        operand_upload(&operands[ROLE_ROUTER], call->device);
    }
    if (view_is_present(&operands[ROLE_SHARED_GATE].before)) {
        set_lone_weight(&operands[ROLE_SHARED_GATE].before, 0, -5.12F / large);
        operand_upload(&operands[ROLE_SHARED_GATE], call->device);
    }
    trial_rewind(call);
}
