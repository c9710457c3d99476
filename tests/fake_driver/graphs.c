/* Events and graphs, for the fake driver and the simulated one. With FAKE_OLD it lacks the optional
 * symbols, as a driver for CUDA 10 does. */
#include "internals.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct CUevent_st {
    fake_object object;
    int64_t microseconds;
};

struct CUgraph_st {
    fake_object object;
    fake_node *nodes;
    size_t count;
};

struct CUgraphExec_st {
    struct CUgraph_st graph;
};

_Atomic int64_t fake_microseconds;
static _Thread_local unsigned capture_mode;

static aw_cu_result append(aw_cu_graph graph, const fake_node *call) {
    fake_node *nodes = realloc(graph->nodes, (graph->count + 1) * sizeof *nodes);
    if (!nodes) {
        return AW_CUDA_ERROR_OUT_OF_MEMORY;
    }
    nodes[graph->count++] = *call;
    graph->nodes = nodes;
    return AW_CUDA_SUCCESS;
}

aw_cu_result fake_submit(aw_cu_stream stream, const fake_node *call) {
    return stream && stream->capture ? append(stream->capture, call) : card_run(call);
}

aw_cu_result fake_enqueue(aw_cu_stream stream, const char *name, void (*body)(const void *),
                          const void *argument, size_t bytes) {
    FAKE_TRY(fake_step());
    FAKE_TRY(fake_owns(stream));
    fake_node call = {.body = body};
    snprintf(call.launch.name, sizeof call.launch.name, "%s", name);
    memcpy(call.args, argument, bytes);
    return fake_submit(stream, &call);
}

bool fake_may_load(aw_cu_stream stream) {
    return !stream || !stream->capture || capture_mode == AW_CU_STREAM_CAPTURE_MODE_RELAXED;
}

aw_cu_result cuEventCreate(aw_cu_event *event, unsigned flags) {
    (void)flags;
    return fake_create(sizeof **event, event);
}

aw_cu_result cuEventDestroy_v2(aw_cu_event event) { return fake_destroy(event); }

aw_cu_result cuEventRecord(aw_cu_event event, aw_cu_stream stream) {
    FAKE_TRY(fake_owns(event));
    event->microseconds = fake_microseconds;
    FAKE_TRY(fake_step());
    return fake_finish(stream);
}

aw_cu_result cuEventElapsedTime(float *milliseconds, aw_cu_event start, aw_cu_event stop) {
    *milliseconds = (float)(stop->microseconds - start->microseconds) / 1000;
    return fake_step();
}

#ifndef FAKE_OLD

aw_cu_result cuThreadExchangeStreamCaptureMode(unsigned *mode) {
    const unsigned before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return AW_CUDA_SUCCESS;
}

aw_cu_result cuStreamIsCapturing(aw_cu_stream stream, unsigned *state) {
    *state = stream && stream->capture;
    return fake_step();
}

aw_cu_result cuStreamBeginCapture_v2(aw_cu_stream stream, unsigned mode) {
    (void)mode;
    FAKE_TRY(fake_finish(stream));
    return fake_create(sizeof *stream->capture, &stream->capture);
}

aw_cu_result cuStreamEndCapture(aw_cu_stream stream, aw_cu_graph *graph) {
    *graph = stream->capture;
    stream->capture = NULL;
    return fake_owns(stream);
}

aw_cu_result cuGraphInstantiate(aw_cu_executable *executable, aw_cu_graph graph, void **node,
                                char *log, size_t log_bytes) {
    (void)node;
    if (log_bytes > 0) {
        log[0] = '\0';
    }
    FAKE_TRY(fake_create(sizeof **executable, executable));
    for (size_t i = 0; i < graph->count; i++) {
        FAKE_TRY(append(&(*executable)->graph, &graph->nodes[i]));
    }
    return AW_CUDA_SUCCESS;
}

aw_cu_result cuGraphInstantiateWithFlags(aw_cu_executable *executable, aw_cu_graph graph,
                                         unsigned long long flags) {
    (void)flags;
    FAKE_TRY(fake_since(11040));
    return cuGraphInstantiate(executable, graph, NULL, NULL, 0);
}

aw_cu_result cuGraphDestroy(aw_cu_graph graph) {
    free(graph->nodes);
    return fake_destroy(graph);
}

aw_cu_result cuGraphExecDestroy(aw_cu_executable executable) {
    return cuGraphDestroy(&executable->graph);
}

aw_cu_result cuGraphUpload(aw_cu_executable executable, aw_cu_stream stream) {
    FAKE_TRY(fake_since(11010));
    FAKE_TRY(fake_owns(executable));
    FAKE_TRY(fake_step());
    return fake_finish(stream);
}

aw_cu_result cuGraphLaunch(aw_cu_executable executable, aw_cu_stream stream) {
    FAKE_TRY(fake_step());
    FAKE_TRY(fake_owns(executable));
    FAKE_TRY(fake_finish(stream));
    fake_microseconds += FAKE_LAUNCH_MICROSECONDS;
    for (size_t i = 0; i < executable->graph.count; i++) {
        FAKE_TRY(card_run(&executable->graph.nodes[i]));
    }
    return AW_CUDA_SUCCESS;
}

#endif
