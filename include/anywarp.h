/* anywarp: the matrix work of mixture-of-experts models, on GPUs and CPUs.
 *
 * Every operation gives the right result or returns a status before it writes anything. Sums are
 * fp32. The same inputs, device, library build, vendor libraries and tuning file give the same
 * bits.
 *
 * On a GPU an operation only enqueues work on the given stream: it does not allocate or wait, and
 * it can be captured in a CUDA graph. On the CPU it has finished when it returns. Several threads
 * may use one context at once, each with a workspace of its own. */
#ifndef ANYWARP_H
#define ANYWARP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define AW_API __attribute__((visibility("default")))
#else
#define AW_API
#endif

#define AW_VERSION_MAJOR 0
#define AW_VERSION_MINOR 1
#define AW_VERSION_PATCH 0

/* The version of the loaded library, as "major.minor.patch". */
AW_API const char *aw_version(void);

/* ---- Statuses ---- */

typedef enum aw_status {
    AW_OK = 0,
    AW_INVALID_ARGUMENT = 1, /* the call is wrong on every device */
    AW_UNSUPPORTED = 2,      /* the call is valid, but this build or device cannot do it */
    AW_NO_DEVICE = 3,        /* no driver, no such device, or a build without GPU kernels */
    AW_OUT_OF_MEMORY = 4,
    AW_DEVICE_ERROR = 5 /* the driver reported a failure */
} aw_status;

/* A few words for a status, such as "invalid argument". */
AW_API const char *aw_status_name(aw_status status);

/* One line on the calling thread's latest failure, naming the argument and its value. It is valid
 * until that thread's next failing call. Never NULL. */
AW_API const char *aw_last_error(void);

/* ---- Descriptors ----
 *
 * A struct that begins with struct_size may gain fields at its end, and zero is every field's
 * default. Start from AW_INIT and set the fields that you need:
 *
 *     aw_route_desc route = AW_INIT(aw_route_desc);
 */
#ifdef __cplusplus
#define AW_INIT(type)                                                                              \
    [] {                                                                                           \
        type desc = {};                                                                            \
        desc.struct_size = sizeof(type);                                                           \
        return desc;                                                                               \
    }()
#else
#define AW_INIT(type)                                                                              \
    { .struct_size = sizeof(type) }
#endif

/* ---- Contexts ---- */

typedef struct aw_context aw_context;

typedef enum aw_device_kind {
    AW_DEVICE_AUTO = 0, /* a GPU where one is usable, or else the CPU */
    AW_DEVICE_CPU = 1,
    AW_DEVICE_GPU = 2
} aw_device_kind;

/* Whether cuBLAS, cuBLASLt and cuinfer may compute the products that they are likely to be faster
 * at. A context is made without them where they are missing. */
typedef enum aw_vendor_use {
    AW_VENDOR_DEFAULT = 0, /* off, unless ANYWARP_VENDOR is 1 */
    AW_VENDOR_ON = 1,
    AW_VENDOR_OFF = 2
} aw_vendor_use;

/* Whether a token must have the same bits whatever its batch: the count of tokens, its place among
 * them, and the strides and alignment of all but the weights. When on, no tuning file changes the
 * bits, and neither vendors' libraries nor FP8 activations are used. */
typedef enum aw_invariance {
    AW_INVARIANCE_DEFAULT = 0, /* off, unless ANYWARP_BATCH_INVARIANT is 1 */
    AW_INVARIANCE_ON = 1,
    AW_INVARIANCE_OFF = 2
} aw_invariance;

typedef struct aw_context_options {
    size_t struct_size;
    int32_t device;       /* an aw_device_kind */
    int32_t device_index; /* which GPU, in the driver's order */
    int64_t cpu_threads;  /* 0: OMP_NUM_THREADS, or else the processors this process may use */
    int64_t vendor;       /* an aw_vendor_use */
    /* The file that `anywarp tune` wrote, or "none". NULL: ANYWARP_TUNING, or else
     * anywarp/tuning.txt in the user's cache folder. One that cannot be used is ignored. */
    const char *tuning_file;
    int64_t batch_invariant; /* an aw_invariance */
} aw_context_options;

typedef struct aw_device_info {
    size_t struct_size;
    int32_t device; /* AW_DEVICE_CPU or AW_DEVICE_GPU */
    int32_t device_index;
    int32_t processors; /* a GPU's multiprocessors, or the CPU threads in use */
    int32_t warp_lanes; /* 0 on the CPU */
    int64_t memory_bytes;
    char name[128];
} aw_device_info;

/* Opens a device and loads its kernels; options may be NULL. A GPU context joins the calling
 * thread's current CUDA context if that is on the chosen GPU and is not a green one, and that must
 * then outlive it. Otherwise it joins the GPU's primary context, which the CUDA runtime and PyTorch
 * use too, and serves its green contexts as well. The default stream of any other context on that
 * GPU gives AW_UNSUPPORTED. No call changes the caller's current CUDA context. The ANYWARP_
 * variables are read here. */
AW_API aw_status aw_context_create(const aw_context_options *options, aw_context **context);

/* The context's work must have finished. NULL is ignored. */
AW_API void aw_context_destroy(aw_context *context);

/* Fills the first info->struct_size bytes of info. */
AW_API aw_status aw_context_device(const aw_context *context, aw_device_info *info);

/* ---- Memory and streams ----
 *
 * For programs without a CUDA toolkit. Memory and streams from CUDA or PyTorch work as well. */

/* A CUstream or cudaStream_t. NULL is the default stream. The CPU ignores it. */
typedef void *aw_stream;

/* The memory is aligned to 256 bytes. Zero bytes give NULL, and aw_free ignores NULL. */
AW_API aw_status aw_malloc(aw_context *context, int64_t bytes, void **memory);
AW_API aw_status aw_free(aw_context *context, void *memory);

/* Copies run after the stream's earlier work, and have finished when they return. */
AW_API aw_status aw_copy_to_device(aw_context *context, void *device, const void *host,
                                   int64_t bytes, aw_stream stream);
AW_API aw_status aw_copy_to_host(aw_context *context, void *host, const void *device, int64_t bytes,
                                 aw_stream stream);

AW_API aw_status aw_stream_create(aw_context *context, aw_stream *stream);
AW_API aw_status aw_stream_destroy(aw_context *context, aw_stream stream);
AW_API aw_status aw_stream_synchronize(aw_context *context, aw_stream stream);

/* ---- Tensors ---- */

typedef enum aw_dtype {
    AW_DTYPE_NONE = 0, /* marks an optional tensor as absent */
    AW_F32 = 1,
    AW_F16 = 2,
    AW_BF16 = 3,
    AW_I32 = 4,
    AW_I64 = 5,
    AW_F8_E4M3 = 6, /* from here on, but for AW_U8, weights alone: see "Quantised weights" */
    AW_INT4_G32 = 7,
    AW_INT4_G64 = 8,
    AW_INT4_G128 = 9,
    AW_F8_E4M3_CHANNEL = 10,
    AW_MXFP4 = 11,
    AW_NVFP4 = 12,
    AW_U8 = 13, /* only in aw_fp4_desc */
    AW_INT8_CHANNEL = 14,
    AW_INT8_G32 = 15,
    AW_INT8_G128 = 16,
    AW_INT4_G32_ORDERED = 17,
    AW_INT4_G64_ORDERED = 18,
    AW_INT4_G128_ORDERED = 19
} aw_dtype;

#define AW_MAX_RANK 3

/* A view of memory on the context's device. Element [i, j] is at data + i * stride[0] +
 * j * stride[1], counted in elements. Strides are zero or more, and data is aligned to one element.
 * The elements of an output overlap neither each other, nor an input, nor the workspace. The fast
 * kernels want a last stride of 1 and rows aligned to 16 bytes; other views take slower ones. */
typedef struct aw_tensor {
    void *data;
    int64_t bytes; /* the size of the buffer from data on; the view is checked against it */
    int32_t dtype; /* an aw_dtype */
    int32_t rank;
    int64_t shape[AW_MAX_RANK];
    int64_t stride[AW_MAX_RANK];
} aw_tensor;

/* Row-major views without padding, of rank 1, 2 and 3. */
AW_API aw_tensor aw_vector(const void *data, int64_t bytes, aw_dtype dtype, int64_t length);
AW_API aw_tensor aw_matrix(const void *data, int64_t bytes, aw_dtype dtype, int64_t rows,
                           int64_t columns);
AW_API aw_tensor aw_matrices(const void *data, int64_t bytes, aw_dtype dtype, int64_t count,
                             int64_t rows, int64_t columns);

/* ---- Quantised weights ----
 *
 * With x in bf16 or fp16, the weight of aw_linear and aw_grouped, and each matrix of an expert, may
 * be FP8, int8, int4 or FP4. The result is that of the exact dequantised weights, of which no copy
 * is made.
 *
 * AW_F8_E4M3 is used where it lies. Its last stride is 1, and it has a tensor of scales in fp32,
 * fp16 or bf16, with one for each 128 x 128 block, partial ones too: [ceil(N / 128), ceil(K / 128)]
 * for each matrix. A weight is the stored number times its block's scale.
 * AW_F8_E4M3_CHANNEL is the same with a scale for each row: [N, 1] for each matrix. AW_INT8_CHANNEL
 * is that with signed bytes, and AW_INT8_G32 and _G128 have [N, ceil(K / group size)] scales.
 *
 * AW_INT4_G32, _G64 and _G128, named for their group size, are made by aw_int4_pack and hold their
 * own scales. Such a tensor has the weights' shape, dense row-major strides, data aligned to 16
 * bytes, and a multiple of 8 rows. Packed matrices of one type and K that lie back to back are also
 * one matrix of all their rows, or a stack. The layout suits every device, but is private to this
 * build of the library: never store it. AW_MXFP4 and AW_NVFP4 are likewise made by aw_fp4_pack.
 *
 * The _ORDERED types are int4 in activation order, whose columns aw_int4_pack has sorted by group.
 * In place of scales they take its `order`: int32, [1, K] for each matrix. Column j multiplies
 * element order[j] of the input, or the last one if there is no such element. They are slower. */

/* The size of a packed matrix. -1 if the type is not int4, or no matrix has this shape. */
AW_API int64_t aw_int4_bytes(aw_dtype dtype, int64_t rows, int64_t columns);

typedef enum aw_int4_layout {
    AW_GPTQ = 1,    /* the classic format, which stores each zero point less one */
    AW_GPTQ_V2 = 2, /* stores the zero points themselves, as QLLM does by default */
    AW_AWQ = 3      /* AWQ's "gemm" version */
} aw_int4_layout;

/* A checkpoint's tensors for a matrix [N, K] with G = ceil(K / group size) groups in a row. A
 * weight is (its number - the zero point) times the scale. All are in host memory, and several
 * threads may pack at once.
 *
 * Where AW_GPTQ's writers differ, the answer is AW_UNSUPPORTED: for a zero point of 0 that is not
 * the last of its word, and for qzeros that are all 8s, like AW_GPTQ_V2's symmetric ones. A
 * symmetric checkpoint may hold 7s or 8s under either name, so leave its qzeros out. */
typedef struct aw_int4_desc {
    size_t struct_size;
    int64_t layout;    /* an aw_int4_layout */
    aw_tensor qweight; /* int32: [ceil(K / 8), N] for GPTQ, [K, N / 8] for AWQ */
    aw_tensor scales;  /* [G, N], fp16 or bf16 */
    aw_tensor qzeros;  /* int32: [G, N / 8]. Optional for GPTQ: without it every zero point is 8 */
    /* Optional: [K], each column's group. Activation order needs a GPTQ layout and an _ORDERED
     * type, and every group but the last must be full. */
    aw_tensor g_idx;
    aw_tensor packed; /* out: [N, K], of the int4 type that has the checkpoint's group size */
    aw_tensor order;  /* out, for an _ORDERED type and only then: int32, [1, K] */
} aw_int4_desc;

AW_API aw_status aw_int4_pack(const aw_int4_desc *desc);

/* The way back, to a form that may be stored: reads packed and any order, and writes qweight,
 * scales, qzeros and, with an order, any g_idx. The layout is AW_GPTQ_V2. A type of scales that
 * would round one is refused. */
AW_API aw_status aw_int4_unpack(const aw_int4_desc *desc);

/* As aw_int4_bytes, for AW_MXFP4 and AW_NVFP4. */
AW_API int64_t aw_fp4_bytes(aw_dtype dtype, int64_t rows, int64_t columns);

/* A checkpoint's tensors for a matrix [N, K] of E2M1 numbers, in host memory. A weight is its
 * number times its block's scale, and in NVFP4 times a global scale. MXFP4 has blocks of 32 columns
 * with E8M0 scales, and NVFP4 of 16 with E4M3 ones. A scale that is not finite is refused, as is
 * one of MXFP4 above 2^17. An MXFP4 weight below 2^-113 may count as 0. */
typedef struct aw_fp4_desc {
    size_t struct_size;
    aw_tensor numbers; /* AW_U8: [N, ceil(K / 2)], with the even column in the low four bits */
    aw_tensor scales;  /* AW_U8: [N, ceil(K / the block's columns)] */
    /* Of NVFP4 alone. fp32: [N / 8], one for each 8 rows, so that a stride of 0 gives all one */
    aw_tensor global_scales;
    aw_tensor packed; /* out: [N, K], AW_MXFP4 or AW_NVFP4 */
} aw_fp4_desc;

AW_API aw_status aw_fp4_pack(const aw_fp4_desc *desc);

/* The way back, to the same weights: reads packed, and writes the others. */
AW_API aw_status aw_fp4_unpack(const aw_fp4_desc *desc);

/* ---- FP8 activations ----
 *
 * As the `fp8_activations` of a call, this lets a kernel round the inputs of FP8 weights to E4M3,
 * which doubles the tensor cores' rate and moves a product by about 3%. Like allow_tf32 it is a
 * permission: Hopper uses it where that is faster, and all else computes as without it. The
 * routers' inputs are never rounded.
 *
 * An input v becomes s times v / s, rounded to nearest even, and at most 448 in size. A dynamic
 * scale s is the largest |v| that shares it, or 1e-10 if that is more, over 448. */

typedef enum aw_fp8_scaling {
    AW_PER_128 = 0,   /* dynamic, for each 128 columns of a row */
    AW_PER_TOKEN = 1, /* dynamic, for each row of x */
    AW_STATIC = 2
} aw_fp8_scaling;

/* An expert's activations take AW_PER_128, but for a routed one's under AW_STATIC. A static scale
 * that is not above 0 gives NaN, which experts in fp16 then mend, slowly, without rounding.
 *
 * x is rounded once, before any route's weight multiplies it, so x_scale also serves the shared
 * expert. With weight_on_input, a checkpoint's is that of the weighted x, and would clip. */
typedef struct aw_fp8_desc {
    size_t struct_size;
    int64_t scaling;      /* an aw_fp8_scaling */
    aw_tensor x_scale;    /* with AW_STATIC and only then: fp32, [1] */
    aw_tensor down_scale; /* likewise, and only for experts: of the routed ones' activations */
} aw_fp8_desc;

/* ---- The norm before a layer ---- */

/* The residual add and RMSNorm of a transformer: h = x + residual, rounded to the type of x, and
 * then for each row y = h / sqrt(mean(h^2) + epsilon) * weight, in fp32 and rounded once. x,
 * residual, sum and y have one type: bf16, fp16 or fp32. y may be exactly x, and sum exactly
 * residual.
 *
 * As the `norm` of aw_linear or aw_moe it runs first, and its y must be exactly that call's x. For
 * one token on Hopper it may then need no launch of its own, unless it works in place. */
typedef struct aw_norm_desc {
    size_t struct_size;
    aw_tensor x;           /* [T, H] */
    aw_tensor residual;    /* optional: [T, H] */
    aw_tensor weight;      /* [H], fp32 or the type of x */
    aw_tensor sum;         /* out, with a residual and only then: h, [T, H] */
    aw_tensor y;           /* out: [T, H] */
    float epsilon;         /* finite, and 0 or more */
    int32_t zero_centered; /* nonzero: multiply by 1 + weight, as Gemma and Qwen3.5 do */
} aw_norm_desc;

AW_API aw_status aw_rms_norm(aw_context *context, const aw_norm_desc *desc, aw_stream stream);

/* ---- Products ----
 *
 * But for quantised weights, the two factors have one type: bf16, fp16 or fp32. The output has the
 * type of x or fp32, and is rounded once. alpha and beta point to host memory and are read during
 * the call, so a graph keeps the values that it captured; NULL means 1 and 0. With beta 0 the
 * output is never read; with alpha 0 or K = 0 the factors are never read.
 *
 * A workspace is device memory of any alignment and content that the call may overwrite. Its size
 * depends on the whole descriptor, alpha and beta too, but on an address only through its
 * alignment. A smaller problem can need more. It is at most 1 GiB. */

typedef enum aw_order { AW_ROW_MAJOR = 0, AW_COLUMN_MAJOR = 1 } aw_order;

/* A matrix, a batch of them or a vector, as BLAS describes one. */
typedef struct aw_array {
    void *data;
    int64_t bytes; /* the buffer's size from data on; with pointers, the least of their sizes */
    int32_t dtype; /* an aw_dtype */
    /* Nonzero if data is an array on the device with a pointer to each matrix of the batch. The
     * library cannot check those: each is aligned to an element and clear of the workspace, and no
     * output overlaps another matrix. */
    int32_t pointers;
    /* A matrix's leading dimension, at least the length of a stored row or column. Or a vector's
     * increment, which is not 0; below 0, the vector's last element lies at data. */
    int64_t step;
    int64_t batch_stride; /* in elements; 0 gives the whole batch one input matrix */
} aw_array;

/* C = alpha op(A) op(B) + beta C, where op(A) is [m, k], op(B) is [k, n] and C is [m, n]. */
typedef struct aw_gemm_desc {
    size_t struct_size;
    int32_t order;                    /* an aw_order */
    int32_t transpose_a, transpose_b; /* nonzero: op is the transpose */
    int32_t allow_tf32;               /* nonzero lets fp32 factors be rounded to TF32 */
    int64_t m, n, k;
    aw_array a, b, c;
    const float *alpha, *beta;
} aw_gemm_desc;

AW_API aw_status aw_gemm_workspace_size(const aw_context *context, const aw_gemm_desc *desc,
                                        int64_t *bytes);
AW_API aw_status aw_gemm(aw_context *context, const aw_gemm_desc *desc, void *workspace,
                         int64_t workspace_bytes, aw_stream stream);

/* `count` such products, whose matrices lie batch_stride apart or behind pointers. */
AW_API aw_status aw_gemm_batched_workspace_size(const aw_context *context, const aw_gemm_desc *desc,
                                                int64_t count, int64_t *bytes);
AW_API aw_status aw_gemm_batched(aw_context *context, const aw_gemm_desc *desc, int64_t count,
                                 void *workspace, int64_t workspace_bytes, aw_stream stream);

/* y = alpha op(A) x + beta y, where A is [m, n]. Unlike BLAS, an empty sum still scales y. */
typedef struct aw_gemv_desc {
    size_t struct_size;
    int32_t order;     /* an aw_order */
    int32_t transpose; /* nonzero: op is the transpose */
    int64_t m, n;
    aw_array a, x, y;
    const float *alpha, *beta;
} aw_gemv_desc;

AW_API aw_status aw_gemv_workspace_size(const aw_context *context, const aw_gemv_desc *desc,
                                        int64_t *bytes);
AW_API aw_status aw_gemv(aw_context *context, const aw_gemv_desc *desc, void *workspace,
                         int64_t workspace_bytes, aw_stream stream);

typedef enum aw_activation {
    AW_IDENTITY = 0,
    AW_RELU = 1,      /* keeps a NaN */
    AW_GELU = 2,      /* with erf */
    AW_GELU_TANH = 3, /* its approximation with tanh */
    AW_SILU = 4,
    AW_RELU2 = 5 /* the square of AW_RELU */
} aw_activation;

/* y = activation(alpha x weight^T + beta y + bias), on views of any strides. With three
 * dimensions it is a batch, and an input of two dimensions serves the whole batch. */
typedef struct aw_linear_desc {
    size_t struct_size;
    aw_tensor x;        /* [M, K] or [B, M, K] */
    aw_tensor weight;   /* [N, K] or [B, N, K] */
    aw_tensor bias;     /* optional: [N], fp32 or the type of x */
    aw_tensor y;        /* out: [M, N], or [B, M, N] if an input has three dimensions */
    int32_t activation; /* an aw_activation */
    int32_t allow_tf32; /* as in aw_gemm_desc */
    /* Nonzero promises that no unfinished work writes the weight, so that it may be read before the
     * stream's previous kernel has ended. */
    int64_t constant_weights;
    const float *alpha, *beta;
    aw_tensor weight_scales;            /* if its format has any; constant if the weight is */
    const aw_norm_desc *norm;           /* optional: writes x first */
    const aw_fp8_desc *fp8_activations; /* optional, if the weight is FP8 */
} aw_linear_desc;

AW_API aw_status aw_linear_workspace_size(const aw_context *context, const aw_linear_desc *desc,
                                          int64_t *bytes);
AW_API aw_status aw_linear(aw_context *context, const aw_linear_desc *desc, void *workspace,
                           int64_t workspace_bytes, aw_stream stream);

/* y[r] = x[r] weight[g]^T for each row r of group g. A group begins where the one before it ended,
 * or at 0, and ends before row offsets[g]. An offset below its group's beginning counts as that,
 * and one above M as M. Rows after the last group are not written, unless `zero_rest` is set. */
typedef struct aw_grouped_desc {
    size_t struct_size;
    aw_tensor x;              /* [M, K] */
    aw_tensor weight;         /* [G, N, K] */
    aw_tensor offsets;        /* [G], int32 or int64, on the device */
    aw_tensor y;              /* out: [M, N] */
    int64_t constant_weights; /* as in aw_linear_desc */
    aw_tensor weight_scales;  /* if its format has any */
    int64_t zero_rest;        /* nonzero: the rows after the last group become zeros */
} aw_grouped_desc;

AW_API aw_status aw_grouped_workspace_size(const aw_context *context, const aw_grouped_desc *desc,
                                           int64_t *bytes);
AW_API aw_status aw_grouped(aw_context *context, const aw_grouped_desc *desc, void *workspace,
                            int64_t workspace_bytes, aw_stream stream);

/* ---- Mixture of experts ----
 *
 * T tokens of hidden size H each take k routes. The router knows G experts, of which this device
 * holds E, each of width I. Without an expert_map, G equals E.
 *
 * x, y and all experts' matrices that are not quantised have one type: bf16, fp16 or fp32. An
 * expert's activations, and each route's output before the final sum, may be rounded to that type.
 * y may be exactly x. A token's result does not depend on the values or routes of the other tokens
 * in the call. Workspaces are as for the products. */

typedef enum aw_score {
    AW_SOFTMAX = 0, /* renormalised, it is the softmax of the k chosen logits */
    AW_SIGMOID = 1,
    AW_SQRT_SOFTPLUS = 2,
    /* Phi-MoE's, which takes no selection bias and no groups. Of a chosen logit c, it is the
     * softmax among c and each lower-ranked l for which (c - l) / max(|l|, c) <= 2 jitter. */
    AW_SPARSE_MIXER = 3
} aw_score;

#define AW_MAX_GROUPS 32

/* How a token's logits become its routes, in fp32:
 *
 *     l = logit + logit_bias, and then with a softcap, softcap tanh(l / softcap)
 *     p = score(l)
 *     the k experts of the largest p + selection_bias are chosen, within the best groups
 *     weight = p / (the sum of the chosen p + epsilon) if renormalising, or else p
 *     weight is multiplied by scale and by expert_scales[id]
 *
 * Without a selection bias experts are ranked by l, since scores can round into a tie. */
typedef struct aw_router_desc {
    size_t struct_size;
    int32_t score;                                       /* an aw_score */
    int32_t bias_on_logits;                              /* nonzero: choose by l + selection_bias */
    aw_tensor logit_bias, selection_bias, expert_scales; /* optional: [G], fp32, bf16 or fp16 */
    /* The experts form `groups` equal runs, of which the best `top_groups` count. They must hold k
     * experts. A group is ranked as its best expert is, or with a `group_top` of 2 by the sum of
     * its best two p + selection_bias. 0 stands for 1 in all three. */
    int64_t groups;
    int32_t top_groups, group_top;
    float scale;           /* 0 stands for 1 */
    float epsilon;         /* 0 stands for 1e-20 */
    float softcap, jitter; /* 0 or more */
    /* To choose as a model does that routes in 16 bits; each is 0, AW_BF16 or AW_F16. The first
     * rounds l before any softcap. The second rounds p, a softplus before its root, each step of
     * the sparse mixer's test, and the sums that rank experts and groups, unless the selection bias
     * has another type. */
    int32_t logits_dtype, scores_dtype;
} aw_router_desc;

/* Each token's k routes, the best first. The lowest id wins a tie, among groups too. A token with a
 * NaN logit or bias, or under a softmax a +Inf logit, gets NaN weights and k distinct, valid ids.
 */
typedef struct aw_route_desc {
    size_t struct_size;
    aw_tensor logits;              /* [T, G], fp32, bf16 or fp16 */
    aw_tensor weights;             /* out: [T, k], fp32, bf16 or fp16 */
    aw_tensor ids;                 /* out: [T, k], int32 or int64 */
    int64_t renormalize;           /* nonzero: divide the k weights by their sum */
    const aw_router_desc *routing; /* NULL: softmax */
} aw_route_desc;

AW_API aw_status aw_route(aw_context *context, const aw_route_desc *desc, aw_stream stream);

/* What an expert computes. With g = gate x + its bias, and u = up x + its bias:
 *
 *     down (activation(min(g, limit)) * (clamp(u, -limit, limit) + up_offset)) + down_bias
 *
 * or down activation(u) + down_bias if it has no gate. gpt-oss has a limit of 7, a slope of 1.702
 * and an up_offset of 1. A shared expert differs only in its limit, and in having no biases, no
 * interleaving and no route's weight. */
typedef struct aw_mlp_desc {
    size_t struct_size;
    int64_t activation; /* an aw_activation; 0 stands for AW_SILU */
    /* Nonzero: gate_up is up alone, [E, I, H], and shared_gate_proj is absent. Then there is no
     * limit, slope or up_offset. */
    int32_t ungated;
    int32_t interleaved;     /* nonzero: gate and up rows alternate, gate first. Not if quantised */
    int32_t weight_on_input; /* nonzero: a route's weight multiplies x, not the expert's output */
    float limit, shared_limit; /* above 0, or 0 for none */
    int32_t limit_after;       /* nonzero: min(activation(g), limit) */
    float slope;               /* AW_SILU becomes g sigmoid(slope g); 0 stands for 1 */
    float up_offset;
    aw_tensor gate_up_bias; /* optional: [E, the rows of gate_up], fp32 or the type of x */
    aw_tensor down_bias;    /* optional: [E, H], likewise */
} aw_mlp_desc;

/* y[t] = sum over j of weights[t, j] * down[e] (silu(gate[e] x[t]) * up[e] x[t]), or what `mlp`
 * describes, where e is ids[t, j], or expert_map[ids[t, j]]. A route adds nothing if its id is
 * outside 0..G-1 or maps outside 0..E-1. An id that a token repeats counts each time. */
typedef struct aw_experts_desc {
    size_t struct_size;
    aw_tensor x;              /* [T, H] */
    aw_tensor gate_up;        /* [E, 2I, H], the I gate rows first */
    aw_tensor down;           /* [E, H, I] */
    aw_tensor ids;            /* [T, k], int32 or int64 */
    aw_tensor weights;        /* [T, k], fp32 or the type of x */
    aw_tensor expert_map;     /* optional: [G], int32 or int64 */
    aw_tensor y;              /* out: [T, H] */
    int64_t constant_weights; /* as in aw_linear_desc, for all weight matrices */
    /* If the formats have any. If gate and up were quantised apart, give up_scales too: each of the
     * two then covers I rows. Only FP8's blocks, where I is no multiple of 128, and orders need it.
     */
    aw_tensor gate_up_scales, up_scales, down_scales;
    const aw_mlp_desc *mlp;             /* optional */
    const aw_fp8_desc *fp8_activations; /* optional, if gate_up and down are FP8 */
} aw_experts_desc;

AW_API aw_status aw_experts_workspace_size(const aw_context *context, const aw_experts_desc *desc,
                                           int64_t *bytes);
AW_API aw_status aw_experts(aw_context *context, const aw_experts_desc *desc, void *workspace,
                            int64_t workspace_bytes, aw_stream stream);

/* The whole block: aw_route on the fp32 logits x router^T, then aw_experts, plus an optional shared
 * expert of width S, whose output is multiplied by sigmoid(x shared_gate^T) if that is given.
 * router_x is read after the norm, and may be exactly x, y or the norm's sum. */
typedef struct aw_moe_desc {
    size_t struct_size;
    aw_tensor x;                /* [T, H] */
    aw_tensor router;           /* [G, H], of the type of x or fp32 */
    aw_tensor gate_up;          /* [E, 2I, H], the I gate rows first */
    aw_tensor down;             /* [E, H, I] */
    aw_tensor expert_map;       /* optional: [G], int32 or int64 */
    aw_tensor shared_gate_proj; /* optional, with the next two: [S, H] */
    aw_tensor shared_up_proj;   /* [S, H] */
    aw_tensor shared_down_proj; /* [H, S] */
    aw_tensor shared_gate;      /* optional: [1, H] */
    aw_tensor y;                /* out: [T, H] */
    aw_tensor ids;              /* optional out: [T, k], int32 or int64, before expert_map */
    aw_tensor weights;          /* optional out: [T, k], fp32 or the type of x */
    int64_t top_k;
    int64_t renormalize;      /* as in aw_route_desc */
    int64_t constant_weights; /* as in aw_experts_desc */
    /* As in aw_experts_desc. The router and shared_gate are never quantised, and
     * shared_gate_proj and shared_up_proj have one type. */
    aw_tensor gate_up_scales, up_scales, down_scales;
    aw_tensor shared_gate_proj_scales, shared_up_proj_scales, shared_down_proj_scales;
    const aw_norm_desc *norm;           /* optional: writes x first */
    const aw_router_desc *routing;      /* as in aw_route_desc */
    const aw_mlp_desc *mlp;             /* as in aw_experts_desc */
    aw_tensor router_x;                 /* optional: like x, and read by the router instead */
    const aw_fp8_desc *fp8_activations; /* as in aw_experts_desc; it covers an FP8 shared expert */
} aw_moe_desc;

AW_API aw_status aw_moe_workspace_size(const aw_context *context, const aw_moe_desc *desc,
                                       int64_t *bytes);
AW_API aw_status aw_moe(aw_context *context, const aw_moe_desc *desc, void *workspace,
                        int64_t workspace_bytes, aw_stream stream);

/* ---- Several GPUs ----
 *
 * Each rank has a GPU context, a NCCL communicator on that GPU, and a thread or a process. */

typedef struct aw_communicator aw_communicator;

/* Any function, cast to one type. */
typedef void (*aw_function)(void);

typedef struct aw_communicator_options {
    size_t struct_size;
    void *nccl; /* an ncclComm_t, whose creation has finished */
    /* All or none: functions of the NCCL that made it. With none, they are taken from the shared
     * NCCL that the process has loaded. Give them if there are several, or if yours is static. */
    aw_function all_reduce;  /* ncclAllReduce */
    aw_function cu_device;   /* ncclCommCuDevice */
    aw_function async_error; /* ncclCommGetAsyncError */
    /* With those, these tell an open group. They are found if that NCCL is shared, so give them if
     * it is static. */
    aw_function group_start; /* ncclGroupStart */
    aw_function group_end;   /* ncclGroupEnd */
} aw_communicator_options;

/* Pairs a context with a NCCL communicator. Both stay the caller's, and must outlive the pair.
 * Neither call involves the other ranks, and the second ignores NULL. */
AW_API aw_status aw_communicator_create(aw_context *context, const aw_communicator_options *options,
                                        aw_communicator **communicator);
AW_API void aw_communicator_destroy(aw_communicator *communicator);

/* y = activation(the sum over the ranks of alpha x weight^T, + beta y + bias), on every rank. The
 * ranks' y have one shape; their K may differ, and be 0. They exchange fp32 sums, and each then
 * applies its own beta, bias and activation, so give every rank the whole bias. A norm is refused,
 * since a rank holds only part of each row.
 *
 * As with any collective, all ranks make the same calls in the same order, one thread at a time for
 * each communicator. If one returns a failure the others wait for it, until it repeats a refused
 * call or ncclCommAbort ends them. Between ncclGroupStart and ncclGroupEnd, which would put off
 * the sum until y is written, it gives AW_UNSUPPORTED. The workspace may be 128 MiB above a
 * product's. */
AW_API aw_status aw_linear_allreduce_workspace_size(const aw_communicator *communicator,
                                                    const aw_linear_desc *desc, int64_t *bytes);
AW_API aw_status aw_linear_allreduce(aw_communicator *communicator, const aw_linear_desc *desc,
                                     void *workspace, int64_t workspace_bytes, aw_stream stream);

#ifdef __cplusplus
}
#endif

#endif
