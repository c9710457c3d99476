/* A linear layer whose K is split over GPUs, with a thread for each. Usage: allreduce GPUS
 *
 *   cc allreduce.c $(pkg-config --cflags --libs anywarp) -I/usr/local/cuda/include -lnccl -pthread
 */
#include "common.h"

#include <nccl.h>
#include <pthread.h>

enum { N = 2, K = 8 };

static const float x[K] = {1, 2, 3, 4, 5, 6, 7, 8};
static const float weight[N][K] = {{1, 1, 1, 1, 1, 1, 1, 1}, {1, -1, 1, -1, 1, -1, 1, -1}};
static const float bias[N] = {0.5F, 10};

typedef struct rank {
    int index, count;
    ncclComm_t nccl;
    float y[N];
} rank;

static void *run_rank(void *argument) {
    rank *self = argument;
    aw_context_options device = AW_INIT(aw_context_options);
    device.device = AW_DEVICE_GPU;
    device.device_index = self->index;
    aw_context *context;
    check(aw_context_create(&device, &context));

    aw_communicator_options options = AW_INIT(aw_communicator_options);
    options.nccl = self->nccl;
    aw_communicator *communicator;
    check(aw_communicator_create(context, &options, &communicator));

    /* This rank's columns of x and of the weight, and the whole bias. */
    const int first = K * self->index / self->count;
    const int k = K * (self->index + 1) / self->count - first;
    float shard[N * K];
    for (int i = 0; i < N * k; i++) {
        shard[i] = weight[i / k][first + i % k];
    }
    const int64_t row_bytes = k * (int64_t)sizeof(float);
    aw_linear_desc layer = AW_INIT(aw_linear_desc);
    layer.x = aw_matrix(upload(context, x + first, row_bytes), row_bytes, AW_F32, 1, k);
    layer.weight = aw_matrix(upload(context, shard, N * row_bytes), N * row_bytes, AW_F32, N, k);
    layer.bias = aw_vector(upload(context, bias, sizeof bias), sizeof bias, AW_F32, N);
    layer.y = aw_matrix(NULL, sizeof self->y, AW_F32, 1, N);
    check(aw_malloc(context, layer.y.bytes, &layer.y.data));

    int64_t bytes;
    void *workspace;
    check(aw_linear_allreduce_workspace_size(communicator, &layer, &bytes));
    check(aw_malloc(context, bytes, &workspace));
    check(aw_linear_allreduce(communicator, &layer, workspace, bytes, NULL));
    check(aw_copy_to_host(context, self->y, layer.y.data, sizeof self->y, NULL));

    void *held[] = {workspace, layer.x.data, layer.weight.data, layer.bias.data, layer.y.data};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) {
        check(aw_free(context, held[i]));
    }
    aw_communicator_destroy(communicator);
    aw_context_destroy(context);
    return NULL;
}

int main(int argc, char **argv) {
    const long count = argc == 2 ? strtol(argv[1], NULL, 10) : 0;
    ncclComm_t comms[K];
    if (count < 1 || count > K || ncclCommInitAll(comms, (int)count, NULL) != ncclSuccess) {
        fprintf(stderr, "usage: allreduce GPUS, from 1 to %d, which NCCL must be able to open\n",
                K);
        return EXIT_FAILURE;
    }
    rank ranks[K];
    pthread_t threads[K];
    for (int i = 0; i < count; i++) {
        ranks[i] = (rank){.index = i, .count = (int)count, .nccl = comms[i]};
        if (pthread_create(&threads[i], NULL, run_rank, &ranks[i]) != 0) {
            fprintf(stderr, "cannot start a thread\n");
            exit(EXIT_FAILURE);
        }
    }
    for (int i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
        printf("rank %d: y = [%g %g]\n", i, ranks[i].y[0], ranks[i].y[1]);
    }
    for (int i = 0; i < count; i++) {
        ncclCommDestroy(comms[i]);
    }
    return EXIT_SUCCESS;
}
