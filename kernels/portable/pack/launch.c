#include "portable/pack/launch.h"

#include "core/sizes.h"
#include "core/status.h"
#include "dispatch/cards.h"
#include "portable/pack/args.h"

/* A factor as the copy sees it: its rows are the ones that become contiguous. */
typedef struct source {
    aw_matrices_view view;
    int64_t count, rows, columns;
    int64_t pitch;
} source;

static source source_of(const aw_product *product, aw_matrices_view view, int64_t rows,
                        aw_copy copy) {
    const bool across = copy == AW_COPY_ACROSS;
    const int64_t columns = across ? rows : product->k;
    return (source){
        .view = across ? aw_transposed_view(view) : view,
        .count = view.pointers || view.batch_stride != 0 ? product->batch : 1,
        .rows = across ? product->k : rows,
        .columns = columns,
        /* Rows that start on a cache line load fastest, but short ones would waste it. */
        .pitch = aw_round_up(columns, columns > 256 ? 64 : AW_ROW_ALIGNMENT)};
}

static int64_t bytes_of(const aw_product *product, aw_matrices_view view, int64_t rows,
                        aw_copy copy) {
    if (copy == AW_NO_COPY) {
        return 0;
    }
    const source from = source_of(product, view, rows, copy);
    const double bytes = (double)from.count * (double)from.rows * (double)from.pitch *
                         (double)aw_dtype_bytes(view.dtype);
    return aw_round_up(bytes < 0x1p50 ? (int64_t)bytes : INT64_C(1) << 50, AW_WORKSPACE_ALIGNMENT);
}

int64_t aw_staging_bytes(const aw_product *p, aw_staging staging) {
    return bytes_of(p, p->x, p->m, staging.x) + bytes_of(p, p->w, p->n, staging.w);
}

double aw_staging_us(const aw_product *product, aw_staging staging) {
    const int launches = (staging.x != AW_NO_COPY) + (staging.w != AW_NO_COPY);
    return aw_h100.pack.start_us * launches +
           (double)aw_staging_bytes(product, staging) / aw_h100.pack.bytes_per_us;
}

static aw_status launch_pack(aw_gpu *gpu, source from, aw_matrices_view to, bool exact,
                             aw_stream stream) {
    const aw_pack_args args = {.from = aw_batch_of(from.view, from.rows),
                               .to = aw_batch_of(to, from.rows),
                               .rows = (int32_t)from.rows,
                               .columns = (int32_t)from.columns,
                               .exact = exact};
    const int64_t row_threads = 2 * aw_ceil_div(from.columns * aw_dtype_bytes(to.dtype), 32);
    const aw_launch launch = {.entry = aw_typed_entry(AW_ENTRY_pack_bf16, to.dtype),
                              .blocks = from.count *
                                        aw_ceil_div(from.rows * row_threads, AW_BLOCK_THREADS),
                              .threads = AW_BLOCK_THREADS,
                              .pdl = true};
    return aw_gpu_launch(gpu, &launch, &args, stream);
}

static aw_status copy_factor(aw_gpu *gpu, const aw_product *product, aw_matrices_view *view,
                             int64_t rows, aw_copy copy, void *workspace, aw_stream stream) {
    if (copy == AW_NO_COPY) {
        return AW_OK;
    }
    const source from = source_of(product, *view, rows, copy);
    const aw_matrices_view to = {.data = workspace,
                                 .dtype = view->dtype,
                                 .batch_stride = from.count > 1 ? from.rows * from.pitch : 0,
                                 .row_stride = from.pitch,
                                 .column_stride = 1};
    *view = copy == AW_COPY_ACROSS ? aw_transposed_view(to) : to;
    return launch_pack(gpu, from, to, false, stream);
}

aw_status aw_gpu_copy(void *gpu, aw_matrices_view to, aw_matrices_view from, int64_t rows,
                      int64_t columns, aw_stream stream) {
    return launch_pack(gpu, (source){.view = from, .count = 1, .rows = rows, .columns = columns},
                       to, true, stream);
}

aw_status aw_stage(aw_gpu *gpu, aw_product *p, aw_staging staging, char *workspace,
                   aw_stream stream) {
    const int64_t x_bytes = bytes_of(p, p->x, p->m, staging.x);
    AW_TRY(copy_factor(gpu, p, &p->x, p->m, staging.x, workspace, stream));
    return copy_factor(gpu, p, &p->w, p->n, staging.w,
                       x_bytes > 0 ? workspace + x_bytes : workspace, stream);
}
