#include "gpu/card_check.h"

#include "base/status.h"
#include "context.h"
#include "gpu/device.h"
#include "gpu/matrix_check.h"
#include "portable/args.h"
#include "portable/probe.h"

#include <stdio.h>

/* Every record of a BI-V100 agrees on this much. */
enum { SAFE_SHARED_BYTES = 48 << 10 };

/* Gives the skills that every thread showed. */
static aw_status try_skills(aw_gpu *gpu, void *memory, aw_stream stream, unsigned *skills) {
    uint32_t of_thread[AW_BLOCK_THREADS] = {0};
    const aw_skills_args args = {.skills = memory, .shared_words = gpu->facts.shared_bytes / 4};
    const aw_launch launch = {.entry = AW_ENTRY_try_skills,
                              .blocks = 1,
                              .threads = AW_BLOCK_THREADS,
                              .shared_bytes = gpu->facts.shared_bytes};
    AW_TRY(aw_gpu_backend.upload(gpu, memory, of_thread, sizeof of_thread, stream));
    AW_TRY(aw_gpu_launch(gpu, &launch, &args, stream));
    AW_TRY(aw_gpu_backend.download(gpu, of_thread, memory, sizeof of_thread, stream));
    *skills = ~0U;
    for (int thread = 0; thread < AW_BLOCK_THREADS; thread++) {
        *skills &= of_thread[thread];
    }
    return AW_OK;
}

static const char *fatal_lack(unsigned skills) {
    if (!(skills & AW_SKILL_RUNS)) {
        return "a kernel wrote nothing, as if built for another card";
    }
    if (!(skills & AW_SKILL_SHUFFLES)) {
        return "shuffles do not reach all the lanes of a warp";
    }
    return skills & AW_SKILL_SHARED ? NULL : "shared memory does not keep its values";
}

static aw_status check_with(aw_gpu *gpu, void *memory, aw_stream stream) {
    aw_facts *facts = &gpu->facts;
    unsigned skills = 0;
    AW_TRY(try_skills(gpu, memory, stream, &skills));
    if (!(skills & AW_SKILL_SHARED) && facts->shared_bytes > SAFE_SHARED_BYTES) {
        snprintf(facts->shared_fault, sizeof facts->shared_fault,
                 "the %d KiB that the card offers do not keep their values",
                 facts->shared_bytes >> 10);
        facts->shared_bytes = SAFE_SHARED_BYTES;
        AW_TRY(try_skills(gpu, memory, stream, &skills));
    }
    const char *lack = fatal_lack(skills);
    if (lack) {
        return AW_FAIL(AW_NO_DEVICE, "%s fails its start-up check: %s", facts->name, lack);
    }
    const unsigned compiled = (skills & AW_SKILL_BF16_BUILTIN ? 1U << AW_BF16 : 0) |
                              (skills & AW_SKILL_F16_BUILTIN ? 1U << AW_F16 : 0);
    return aw_check_matrix_unit(gpu, compiled, memory, stream);
}

static aw_status check_on(aw_gpu *gpu, aw_stream stream) {
    void *memory = NULL;
    AW_TRY(aw_gpu_backend.allocate(gpu, AW_MATRIX_CHECK_BYTES, &memory));
    const aw_status status = check_with(gpu, memory, stream);
    const aw_status released = aw_gpu_backend.release(gpu, memory);
    return status != AW_OK ? status : released;
}

/* On a stream of its own, so that it neither waits for the caller's work nor joins a capture. */
aw_status aw_check_card(aw_gpu *gpu) {
    aw_stream stream = NULL;
    AW_TRY(aw_gpu_backend.create_stream(gpu, &stream));
    const aw_status status = check_on(gpu, stream);
    const aw_status destroyed = aw_gpu_backend.destroy_stream(gpu, stream);
    return status != AW_OK ? status : destroyed;
}
