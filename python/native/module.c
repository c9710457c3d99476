/* anywarp._native: a function for each operation, which fills its descriptor from tensors.
 * _native.pyi names the arguments. */
#include "call.h"

#include "contexts.h"
#include "options.h"
#include "tables.h"

#include <pthread.h>
#include <string.h>

enum { NORM_ARGUMENTS = 4 };

#define OPERATION(name)                                                                            \
    static aw_status size_##name(const aw_context *context, const void *desc, int64_t *bytes) {    \
        return aw_##name##_workspace_size(context, desc, bytes);                                   \
    }                                                                                              \
    static aw_status run_##name(aw_context *context, const void *desc, void *workspace,            \
                                int64_t bytes, aw_stream stream) {                                 \
        return aw_##name(context, desc, workspace, bytes, stream);                                 \
    }                                                                                              \
    static const operation name##_operation = {size_##name, run_##name};
OPERATION(linear)
OPERATION(grouped)
OPERATION(experts)
OPERATION(moe)

static aw_status run_route(aw_context *context, const void *desc, void *workspace, int64_t bytes,
                           aw_stream stream) {
    (void)workspace;
    (void)bytes;
    return aw_route(context, desc, stream);
}
static const operation route_operation = {NULL, run_route};

static aw_status run_norm(aw_context *context, const void *desc, void *workspace, int64_t bytes,
                          aw_stream stream) {
    (void)workspace;
    (void)bytes;
    return aw_rms_norm(context, desc, stream);
}
static const operation norm_operation = {NULL, run_norm};

static bool read_count(PyObject *number, int64_t *count) {
    int overflow = 0;
    *count = PyLong_CheckExact(number) ? PyLong_AsLongLongAndOverflow(number, &overflow) : -1;
    return *count >= 0;
}

static bool read_flag(PyObject *flag, int64_t *value) {
    *value = flag == Py_True;
    return PyBool_Check(flag);
}

static bool read_scale(PyObject *number, float *scale) {
    if (!PyFloat_CheckExact(number) && !PyLong_CheckExact(number)) {
        return false;
    }
    *scale = (float)PyFloat_AsDouble(number);
    return !PyErr_Occurred();
}

static bool read_activation(PyObject *number, int32_t *activation) {
    int64_t code = 0;
    const bool read = read_count(number, &code) && code <= INT32_MAX;
    *activation = (int32_t)code;
    return read;
}

/* None leaves the view absent. */
static bool read_rows_like(call *c, PyObject *tensor, aw_tensor *view, const extent *shape) {
    extent own;
    return tensor == Py_None || (read_rows(c, tensor, view, &own) && is_same_extent(&own, shape));
}

/* Reads the tokens, and the arguments that NORM_ARGUMENTS counts: the norm's weight or None, its
 * epsilon, whether it is zero-centred, and the residual or None. With a weight, the first results
 * are the normalised tokens, which take the place of x, and the sum if there is a residual. */
static bool read_tokens(call *c, PyObject *tokens, PyObject *const *given, aw_tensor *x,
                        extent *shape, aw_norm_desc *norm) {
    if (!read_rows(c, tokens, x, shape)) {
        return false;
    }
    if (given[0] == Py_None) {
        return given[3] == Py_None;
    }
    int64_t zero_centered = 0;
    if (!(read_tensor(c, given[0], &norm->weight) && read_scale(given[1], &norm->epsilon) &&
          read_flag(given[2], &zero_centered) &&
          add_result(c, Py_None, shape, c->first_dtype, 2, &norm->y))) {
        return false;
    }
    norm->zero_centered = (int32_t)zero_centered;
    norm->x = *x;
    *x = norm->y;
    return given[3] == Py_None || (read_rows_like(c, given[3], &norm->residual, shape) &&
                                   add_result(c, Py_None, shape, c->first_dtype, 2, &norm->sum));
}

static const aw_norm_desc *if_given(const aw_norm_desc *norm) {
    return norm->y.dtype == AW_DTYPE_NONE ? NULL : norm;
}

static bool rms_norm(call *c, PyObject *const *given) {
    aw_norm_desc norm = AW_INIT(aw_norm_desc);
    aw_tensor y;
    extent shape;
    return read_tokens(c, given[0], given + 1, &y, &shape, &norm) && if_given(&norm) &&
           run_call(c, &norm_operation, &norm);
}

static bool linear(call *c, PyObject *const *given) {
    aw_linear_desc desc = AW_INIT(aw_linear_desc);
    aw_norm_desc norm = AW_INIT(aw_norm_desc);
    aw_fp8_desc fp8;
    extent shape;
    if (!(read_tokens(c, given[0], given + 6, &desc.x, &shape, &norm) &&
          read_flag(given[5], &desc.constant_weights) &&
          read_weight(c, given[1], &desc.weight, &desc.weight_scales, NULL) &&
          read_fp8_activations(c, given + 1, 1, 1, NULL, &fp8, &desc.fp8_activations) &&
          desc.weight.rank == 2 && read_tensor(c, given[2], &desc.bias) &&
          read_activation(given[4], &desc.activation) && autocast_spares(c, &desc.bias))) {
        return false;
    }
    desc.norm = if_given(&norm);
    shape.sizes[shape.rank - 1] = desc.weight.shape[0];
    return add_result(c, given[3], &shape, c->first_dtype, 2, &desc.y) &&
           run_call(c, &linear_operation, &desc);
}

static void transpose(aw_tensor *matrices) {
    const aw_tensor old = *matrices;
    const int last = old.rank - 1;
    for (int i = 0; i < 2; i++) {
        matrices->shape[last - i] = old.shape[last - 1 + i];
        matrices->stride[last - i] = old.stride[last - 1 + i];
    }
}

/* Of matrices and batches of them, whose batches are equal. */
static bool matmul(call *c, PyObject *const *given) {
    aw_linear_desc desc = AW_INIT(aw_linear_desc);
    aw_tensor *x = &desc.x;
    aw_tensor *w = &desc.weight;
    int64_t transpose_a = 0;
    int64_t transpose_b = 0;
    float alpha = 1;
    float beta = 0;
    if (!(read_tensor(c, given[0], x) && read_weight(c, given[1], w, NULL, NULL) && x->rank >= 2 &&
          w->rank >= 2 && read_flag(given[3], &transpose_a) && read_flag(given[4], &transpose_b) &&
          read_scale(given[5], &alpha) && read_scale(given[6], &beta) &&
          (beta == 0 || given[2] != Py_None) && autocast_spares(c, NULL))) {
        return false;
    }
    if (transpose_a) {
        transpose(x);
    }
    if (!transpose_b) {
        transpose(w);
    }
    desc.alpha = &alpha;
    desc.beta = &beta;
    const aw_tensor *longer = x->rank >= w->rank ? x : w;
    extent shape = {longer->rank, {longer->shape[0]}};
    shape.sizes[shape.rank - 2] = x->shape[x->rank - 2];
    shape.sizes[shape.rank - 1] = w->shape[w->rank - 2];
    return add_result(c, given[2], &shape, c->first_dtype, shape.rank, &desc.y) &&
           run_call(c, &linear_operation, &desc);
}

static bool grouped(call *c, PyObject *const *given) {
    aw_grouped_desc desc = {.struct_size = sizeof desc, .zero_rest = 1}; /* y is fresh memory */
    if (!(read_tensor(c, given[0], &desc.x) &&
          read_weight(c, given[1], &desc.weight, &desc.weight_scales, NULL) &&
          read_tensor(c, given[2], &desc.offsets) && autocast_spares(c, NULL))) {
        return false;
    }
    const extent shape = {2, {desc.x.shape[0], desc.weight.shape[1]}};
    return add_result(c, Py_None, &shape, c->first_dtype, 2, &desc.y) &&
           run_call(c, &grouped_operation, &desc);
}

static bool route(call *c, PyObject *const *given) {
    aw_route_desc desc = AW_INIT(aw_route_desc);
    aw_router_desc routing;
    extent shape;
    int64_t top_k = 0;
    if (!(read_rows(c, given[0], &desc.logits, &shape) && read_count(given[1], &top_k) &&
          top_k <= desc.logits.shape[1] && read_flag(given[2], &desc.renormalize) &&
          read_routing(c, given[3], &routing, &desc.routing))) {
        return false;
    }
    shape.sizes[shape.rank - 1] = top_k;
    return add_result(c, Py_None, &shape, AW_F32, 2, &desc.weights) &&
           add_result(c, Py_None, &shape, AW_I32, 2, &desc.ids) &&
           run_call(c, &route_operation, &desc);
}

static bool has_expert_count(PyObject *number, const aw_experts_desc *desc) {
    int overflow = 0;
    const int64_t count =
        PyLong_CheckExact(number) ? PyLong_AsLongLongAndOverflow(number, &overflow) : -2;
    const aw_tensor *known = desc->expert_map.rank > 0 ? &desc->expert_map : &desc->gate_up;
    return !overflow && (count == -1 || count == known->shape[0]);
}

static bool experts(call *c, PyObject *const *given) {
    aw_experts_desc desc = AW_INIT(aw_experts_desc);
    aw_mlp_desc mlp;
    aw_fp8_desc fp8;
    extent shape;
    return read_rows(c, given[0], &desc.x, &shape) &&
           read_weight(c, given[1], &desc.gate_up, &desc.gate_up_scales, &desc.up_scales) &&
           read_weight(c, given[2], &desc.down, &desc.down_scales, NULL) &&
           read_tensor(c, given[3], &desc.weights) && read_tensor(c, given[4], &desc.ids) &&
           read_tensor(c, given[5], &desc.expert_map) && has_expert_count(given[6], &desc) &&
           read_mlp(c, given[8], &mlp, &desc.mlp) &&
           read_fp8_activations(c, given + 1, 2, 2, desc.mlp, &fp8, &desc.fp8_activations) &&
           add_result(c, given[7], &shape, c->first_dtype, 2, &desc.y) &&
           run_call(c, &experts_operation, &desc);
}

static bool add_routes(call *c, aw_moe_desc *desc) {
    const extent shape = {2, {desc->x.shape[0], desc->top_k}};
    return desc->top_k <= desc->router.shape[0] &&
           add_result(c, Py_None, &shape, AW_F32, 2, &desc->weights) &&
           add_result(c, Py_None, &shape, AW_I32, 2, &desc->ids);
}

static bool run_block(call *c, PyObject *const *given, bool with_routes) {
    aw_moe_desc desc = AW_INIT(aw_moe_desc);
    aw_router_desc routing;
    aw_mlp_desc mlp;
    aw_fp8_desc fp8;
    aw_tensor *weights[][3] = {{&desc.router},
                               {&desc.gate_up, &desc.gate_up_scales, &desc.up_scales},
                               {&desc.down, &desc.down_scales},
                               {&desc.shared_gate_proj, &desc.shared_gate_proj_scales},
                               {&desc.shared_up_proj, &desc.shared_up_proj_scales},
                               {&desc.shared_down_proj, &desc.shared_down_proj_scales},
                               {&desc.shared_gate}};
    extent shape;
    aw_norm_desc norm = AW_INIT(aw_norm_desc);
    bool read = read_tokens(c, given[0], given + 12, &desc.x, &shape, &norm);
    desc.norm = if_given(&norm);
    for (size_t i = 0; read && i < sizeof weights / sizeof weights[0]; i++) {
        read = read_weight(c, given[1 + i], weights[i][0], weights[i][1], weights[i][2]);
    }
    return read && read_tensor(c, given[8], &desc.expert_map) &&
           read_count(given[9], &desc.top_k) && read_flag(given[10], &desc.renormalize) &&
           read_flag(given[11], &desc.constant_weights) &&
           read_rows_like(c, given[18], &desc.router_x, &shape) &&
           read_routing(c, given[16], &routing, &desc.routing) &&
           read_mlp(c, given[17], &mlp, &desc.mlp) &&
           read_fp8_activations(c, given + 2, 2, 5, desc.mlp, &fp8, &desc.fp8_activations) &&
           add_result(c, Py_None, &shape, c->first_dtype, 2, &desc.y) &&
           (!with_routes || (!desc.norm && add_routes(c, &desc))) &&
           run_call(c, &moe_operation, &desc);
}

static bool moe(call *c, PyObject *const *given) { return run_block(c, given, false); }

static bool moe_with_routes(call *c, PyObject *const *given) { return run_block(c, given, true); }

static PyObject *packed_bytes(PyObject *module, PyObject *arguments) {
    (void)module;
    int code = 0;
    long long rows = 0;
    long long columns = 0;
    return PyArg_ParseTuple(arguments, "iLL", &code, &rows, &columns)
               ? PyLong_FromLongLong(aw_packed_bytes((aw_dtype)code, rows, columns))
               : NULL;
}

/* A packer's refusals are of the caller's own tensors, by their names, and hold on every device. */
static bool end_conversion(call *c, PyThreadState *thread, aw_status status) {
    PyEval_RestoreThread(thread);
    if (status != AW_OK) {
        PyErr_SetString(PyExc_ValueError, aw_last_error());
        return false;
    }
    c->results[c->result_count++] = Py_NewRef(Py_None);
    return true;
}

static bool read_packed(call *c, PyObject *weight, aw_tensor *packed, aw_tensor *order) {
    return read_weight(c, weight, packed, order, NULL) && c->device == CPU_DEVICE;
}

static bool convert_int4(call *c, PyObject *const *given,
                         aw_status (*convert)(const aw_int4_desc *)) {
    aw_int4_desc desc = AW_INIT(aw_int4_desc);
    if (!(read_count(given[0], &desc.layout) && read_tensor(c, given[1], &desc.qweight) &&
          read_tensor(c, given[2], &desc.scales) && read_tensor(c, given[3], &desc.qzeros) &&
          read_tensor(c, given[4], &desc.g_idx) &&
          read_packed(c, given[5], &desc.packed, &desc.order))) {
        return false;
    }
    PyThreadState *thread = PyEval_SaveThread();
    return end_conversion(c, thread, convert(&desc));
}

static bool int4_pack(call *c, PyObject *const *given) {
    return convert_int4(c, given, aw_int4_pack);
}

static bool int4_unpack(call *c, PyObject *const *given) {
    return convert_int4(c, given, aw_int4_unpack);
}

static bool convert_fp4(call *c, PyObject *const *given,
                        aw_status (*convert)(const aw_fp4_desc *)) {
    aw_fp4_desc desc = AW_INIT(aw_fp4_desc);
    if (!(read_tensor(c, given[0], &desc.numbers) && read_tensor(c, given[1], &desc.scales) &&
          read_tensor(c, given[2], &desc.global_scales) &&
          read_packed(c, given[3], &desc.packed, &(aw_tensor){0}))) {
        return false;
    }
    PyThreadState *thread = PyEval_SaveThread();
    return end_conversion(c, thread, convert(&desc));
}

static bool fp4_pack(call *c, PyObject *const *given) { return convert_fp4(c, given, aw_fp4_pack); }

static bool fp4_unpack(call *c, PyObject *const *given) {
    return convert_fp4(c, given, aw_fp4_unpack);
}

/* A model run without torch.no_grad() is common, and the dispatcher is slow. */
static PyObject *call_under_node(PyObject *module, const char *name, PyObject *const *given,
                                 Py_ssize_t count) {
    PyObject *function = PyObject_GetAttrString(module, name);
    PyObject *arguments = function ? tuple_of(given, count) : NULL;
    PyObject *result =
        arguments ? PyObject_CallFunctionObjArgs(torch.call_under_node, function, arguments, NULL)
                  : NULL;
    Py_XDECREF(arguments);
    Py_XDECREF(function);
    return result;
}

/* Each with its counts of required arguments and of options, and the caller's output among them. */
// clang-format off
#define FUNCTIONS(X) \
    X(rms_norm, 1 + NORM_ARGUMENTS, 0, NULL) \
    X(linear, 6 + NORM_ARGUMENTS, 0, given[3]) \
    X(matmul, 7, 0, given[2]) \
    X(grouped, 3, 0, NULL) \
    X(route, 3, 1, NULL) \
    X(experts, 8, 1, given[7]) \
    X(moe, 12 + NORM_ARGUMENTS, 3, NULL) \
    X(moe_with_routes, 12 + NORM_ARGUMENTS, 3, NULL) \
    X(int4_pack, 6, 0, NULL) \
    X(int4_unpack, 6, 0, NULL) \
    X(fp4_pack, 4, 0, NULL) \
    X(fp4_unpack, 4, 0, NULL)
// clang-format on

static bool is_absent(const PyObject *output) { return !output || output == Py_None; }

#define DEFINE(name, required, options, output)                                                    \
    static PyObject *call_##name(PyObject *module, PyObject *const *arguments, Py_ssize_t count) { \
        call c;                                                                                    \
        PyObject *given[(required) + (options)] = {0};                                             \
        const bool succeeded =                                                                     \
            begin_call(&c, arguments, count, required, options, given) && name(&c, given);         \
        PyObject *answer = end_call(&c, succeeded);                                                \
        if (answer && c.needs_node && is_absent(output)) {                                         \
            Py_DECREF(answer);                                                                     \
            return call_under_node(module, #name, arguments, count);                               \
        }                                                                                          \
        return answer;                                                                             \
    }
FUNCTIONS(DEFINE)

#define LIST(name, required, options, output)                                                      \
    {#name, (PyCFunction)(void (*)(void))call_##name, METH_FASTCALL, NULL},
static PyMethodDef functions[] = {FUNCTIONS(LIST){"packed_bytes", packed_bytes, METH_VARARGS, NULL},
                                  {"is_batch_invariant", is_batch_invariant, METH_NOARGS, NULL},
                                  {"set_batch_invariant", set_batch_invariant, METH_O, NULL},
                                  {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "anywarp._native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    if (!torch_load() || !load_option_names()) {
        return NULL;
    }
    if (pthread_atfork(NULL, NULL, forget_contexts) != 0) {
        return PyErr_NoMemory();
    }
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (PyModule_AddStringConstant(module, "version", aw_version()) < 0 || !add_tables(module))) {
        Py_CLEAR(module);
    }
    return module;
}
