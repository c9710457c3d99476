/* What a back end offers: its device's properties, and entries of the kernel table. */
#ifndef AW_CORE_KERNEL_H
#define AW_CORE_KERNEL_H

#include "core/problem.h"

enum { AW_VENDOR_LIBRARIES = 3 };

/* Plain data, so that selection can be tested without the device. */
typedef struct aw_device_props {
    aw_device_kind kind;
    int index;
    char name[128];
    int processors; /* multiprocessors, or CPU threads */
    int64_t memory_bytes;
    int64_t cache_bytes;    /* the last level */
    unsigned cpu_sets;      /* see cpu/sets.h */
    int warp_lanes;         /* this and the rest are 0 on the CPU */
    int compute_capability; /* 90 for 9.0 */
    int shared_bytes;       /* the most that one block may ask for */
    int driver_version;     /* 13000 for 13.0 */
    int bytes_per_cycle;    /* of memory at its peak, in a multiprocessor's cycle; 0 if unknown */
    bool hopper;            /* the Hopper kernels are loaded, and tensor maps can be encoded */
    bool corex;             /* an Iluvatar card, whose compute capability is not NVIDIA's */
    unsigned matrix_types;  /* bit 1 << dtype: the tile primitive may use the matrix instruction */
    int cublas_version;     /* 130100 for 13.1.0; 0 until it is open */
    uint64_t vendor_capabilities[AW_VENDOR_LIBRARIES]; /* see vendor/capabilities.h */
    /* Why corex/card_check.h took a type from matrix_types, or lowered shared_bytes; or empty. */
    char matrix_fault[256];
    char shared_fault[256];
} aw_device_props;

/* The steps in which a kernel covers a problem. The conformance test probes around them. */
typedef struct aw_tile {
    int m; /* tokens of one expert */
    int n; /* weight rows */
    int k; /* terms of the sum */
} aw_tile;

/* An order of summation. In an invariant problem, all kernels of one order give a token the same
 * bits, whatever the other tokens and the layout of their rows; they may then refuse more. Some
 * kernel of the order must take any count of tokens if one takes many. */
typedef enum aw_sum_order {
    AW_NO_ORDER,
    AW_PORTABLE_ORDER,
    AW_HOPPER_ORDER,
    AW_CPU_PLAIN_ORDER,
    AW_CPU_AVX2_ORDER,
    AW_CPU_AVX512_ORDER,
    AW_CPU_AVX512_BF16_ORDER
} aw_sum_order;

/* What a kernel runs, as sets with bit 1 << value. All else is refused before it is asked. */
typedef struct aw_caps {
    unsigned formats;     /* of quantised weights */
    unsigned activations; /* of a product's epilogue, but for the identity; or of experts' gates */
    unsigned scores;      /* of a router */
    bool rounds_to_fp8; /* it always does, as aw_fp8_desc says, and so takes only calls with one */
    bool one_token;     /* of experts or a block: it takes no more */
    aw_sum_order order;
} aw_caps;

typedef struct aw_kernel {
    const char *name;
    unsigned ops; /* a set of aw_op */
    aw_device_kind device;
    aw_tile tile;
    aw_caps caps;
    /* NULL if the kernel can run the problem, or else the reason why not. A kernel that accepts a
     * problem accepts any run of its tokens too. Ask through aw_refusal_of. */
    const char *(*refusal)(const aw_device_props *props, const aw_problem *problem);
    /* A rough time in microseconds; the lowest wins. */
    double (*cost)(const aw_device_props *props, const aw_problem *problem);
    /* Never shrinks as tokens grow, and is no larger for a run of the problem's tokens. */
    int64_t (*workspace_bytes)(const aw_device_props *props, const aw_problem *problem);
    /* device is the back end's own state. workspace is aligned to AW_WORKSPACE_ALIGNMENT. */
    aw_status (*launch)(void *device, const aw_problem *problem, void *workspace, aw_stream stream);
    /* Optional: whether its launch can also run this checked norm, which writes the problem's x. */
    bool (*fuses_norm)(const aw_problem *problem, const aw_norm_desc *norm);
    bool vendor; /* it calls a vendor's library, whose state it is given in place of the device */
} aw_kernel;

/* For kernels that have nothing to say there. */
const char *aw_refuses_nothing(const aw_device_props *props, const aw_problem *problem);
int64_t aw_needs_no_workspace(const aw_device_props *props, const aw_problem *problem);

const char *aw_refusal_of(const aw_kernel *kernel, const aw_device_props *props,
                          const aw_problem *problem);

/* A kind of device. Arguments reach it checked, and sizes are above zero. */
typedef struct aw_backend {
    aw_status (*open)(const aw_context_options *options, void **device, aw_device_props *props);
    void (*close)(void *device);
    /* Brackets every call below and every kernel launch: makes the device current on this thread,
     * and puts back what was current. */
    aw_status (*enter)(void *device, bool *switched);
    /* In its place for work on a stream, which must stay the one that the caller means. */
    aw_status (*enter_stream)(void *device, aw_stream stream, bool *switched);
    void (*leave)(void *device, bool switched);
    aw_status (*allocate)(void *device, int64_t bytes, void **memory);
    aw_status (*release)(void *device, void *memory);
    aw_status (*upload)(void *device, void *to, const void *from, int64_t bytes, aw_stream stream);
    aw_status (*download)(void *device, void *to, const void *from, int64_t bytes,
                          aw_stream stream);
    aw_status (*create_stream)(void *device, aw_stream *stream);
    aw_status (*destroy_stream)(void *device, aw_stream stream);
    aw_status (*synchronize)(void *device, aw_stream stream);
    /* Enqueues zeros for a matrix of any strides: the result of an empty sum. */
    aw_status (*clear)(void *device, const aw_tensor *matrix, aw_stream stream);
    aw_status (*norm)(void *device, const aw_norm_desc *norm, aw_stream stream);
    /* Enqueues a copy between matrices of one float type and any strides. GPUs only. */
    aw_status (*copy)(void *device, aw_matrices_view to, aw_matrices_view from, int64_t rows,
                      int64_t columns, aw_stream stream);
} aw_backend;

#endif
