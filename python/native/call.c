#include "call.h"

#include "contexts.h"
#include "core/sizes.h"

#include <string.h>

/* A tensor as PyTorch has it. */
typedef struct strided {
    void *data;
    int64_t bytes;
    aw_dtype dtype;
    extent shape, strides;
} strided;

bool decline(const call *c) {
    if (!c->dispatched && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
    }
    return false;
}

static bool nothing_watches(void) {
    int64_t dual_level = 0;
    return is_false(PyObject_CallNoArgs(torch.count_dispatch_modes)) &&
           is_false(PyObject_CallNoArgs(torch.is_tracing)) &&
           take_integer(PyObject_GetAttr(torch.forward_ad, names._current_level), &dual_level) &&
           dual_level < 0;
}

bool begin_call(call *c, PyObject *const *arguments, Py_ssize_t count, int required, int options,
                PyObject **given) {
    *c = (call){0};
    if (count <= required || count > required + options + 1) {
        PyErr_Format(PyExc_TypeError, "takes %d to %d arguments, not %zd", required + 1,
                     required + options + 1, count);
        return false;
    }
    for (int i = 0; i < required + options; i++) {
        given[i] = i < count - 1 ? arguments[i] : Py_None;
    }
    c->dispatched = arguments[count - 1] == Py_True;
    if (c->dispatched) {
        return true;
    }
    c->records_gradients = !is_false(PyObject_CallNoArgs(torch.is_grad_enabled));
    return !PyErr_Occurred() && nothing_watches();
}

bool autocast_spares(const call *c, const aw_tensor *bias) {
    if (c->dispatched || is_false(PyObject_CallNoArgs(torch.is_autocasting))) {
        return true;
    }
    PyObject *dtype = PyErr_Occurred()
                          ? NULL
                          : PyObject_CallFunctionObjArgs(torch.autocast_dtype, c->first, NULL);
    const bool spares =
        dtype == Py_None || (dtype_of(dtype) == c->first_dtype && (!bias || bias->dtype != AW_F32));
    Py_XDECREF(dtype);
    return spares;
}

bool is_same_extent(const extent *a, const extent *b) {
    return a->rank == b->rank && memcmp(a->sizes, b->sizes, (size_t)a->rank * sizeof(int64_t)) == 0;
}

static bool take_extent(PyObject *tuple, extent *sizes) {
    const Py_ssize_t rank = tuple ? PyTuple_Size(tuple) : -1;
    bool read = rank >= 0 && rank <= MOST_DIMENSIONS;
    sizes->rank = (int)rank;
    for (int d = 0; read && d < rank; d++) {
        sizes->sizes[d] = PyLong_AsLongLong(PyTuple_GetItem(tuple, d));
        read = sizes->sizes[d] >= 0;
    }
    Py_XDECREF(tuple);
    return read;
}

static bool is_plain(call *c, PyObject *tensor) {
    const PyObject *type = (PyObject *)Py_TYPE(tensor);
    if ((type != torch.Tensor && type != torch.Parameter) ||
        !is_false(call_method(tensor, names.is_neg))) {
        return false;
    }
    c->needs_node =
        c->records_gradients && !is_false(PyObject_GetAttr(tensor, names.requires_grad));
    return !c->needs_node;
}

static bool read_device(PyObject *tensor, int64_t *device) {
    return take_integer(call_method(tensor, names.get_device), device) &&
           is_true(PyObject_GetAttr(tensor, *device == CPU_DEVICE ? names.is_cpu : names.is_cuda));
}

/* The storage is asked for its size, since it can be shrunk under its tensors, as FSDP does. */
static bool read_memory(PyObject *tensor, strided *t) {
    PyObject *storage = call_method(tensor, names.untyped_storage);
    int64_t offset = 0;
    const bool read = storage && take_integer(call_method(storage, names.nbytes), &t->bytes) &&
                      take_integer(call_method(tensor, names.storage_offset), &offset) &&
                      take_address(call_method(tensor, names.data_ptr), &t->data);
    Py_XDECREF(storage);
    if (read) {
        const int64_t before = offset * aw_dtype_bytes(t->dtype);
        t->bytes = t->data && t->bytes > before ? t->bytes - before : 0;
    }
    return read;
}

/* `quantised` is the type of a weight's values, and AW_DTYPE_NONE for any other tensor. */
static bool read_dtype(PyObject *tensor, aw_dtype quantised, aw_dtype *dtype) {
    PyObject *object = PyObject_GetAttr(tensor, names.dtype);
    *dtype = quantised == AW_DTYPE_NONE         ? dtype_of(object)
             : object == torch_dtype(quantised) ? quantised
                                                : AW_DTYPE_NONE;
    Py_XDECREF(object);
    return *dtype != AW_DTYPE_NONE;
}

static bool read_strided_as(call *c, PyObject *tensor, aw_dtype quantised, strided *t) {
    int64_t device = 0;
    if (!((c->dispatched || is_plain(c, tensor)) && read_dtype(tensor, quantised, &t->dtype) &&
          read_device(tensor, &device) && read_memory(tensor, t) &&
          take_extent(PyObject_GetAttr(tensor, names.shape), &t->shape) &&
          take_extent(call_method(tensor, names.stride), &t->strides) &&
          t->strides.rank == t->shape.rank)) {
        return decline(c);
    }
    if (!c->first) {
        c->first = tensor;
        c->first_dtype = t->dtype;
        c->device = device;
    }
    c->signature = mix(c->signature, t->dtype);
    for (int d = 0; d < t->shape.rank; d++) {
        c->signature = mix(c->signature, (uint64_t)t->shape.sizes[d]);
    }
    return device == c->device;
}

static bool read_strided(call *c, PyObject *tensor, strided *t) {
    return read_strided_as(c, tensor, AW_DTYPE_NONE, t);
}

/* Merges leading dimensions until `rank` are left, if their strides allow. */
static bool fold(const strided *t, int rank, aw_tensor *view) {
    const int leading = t->shape.rank - rank + 1;
    if (rank < 1 || rank > AW_MAX_RANK || leading < 0) {
        return false;
    }
    *view = (aw_tensor){.data = t->data, .bytes = t->bytes, .dtype = t->dtype, .rank = rank};
    for (int d = 1; d < rank; d++) {
        view->shape[d] = t->shape.sizes[leading + d - 1];
        view->stride[d] = t->strides.sizes[leading + d - 1];
    }
    int64_t rows = 1;
    int64_t step = 0; /* the library ignores that of a single row */
    for (int d = leading - 1; d >= 0; d--) {
        const int64_t size = t->shape.sizes[d];
        if (size != 1 && rows == 1) {
            step = t->strides.sizes[d];
        } else if (size > 1 && rows > 1 && t->strides.sizes[d] != rows * step) {
            return false;
        }
        if (__builtin_mul_overflow(rows, size, &rows)) {
            return false;
        }
    }
    view->shape[0] = rows;
    view->stride[0] = step;
    return true;
}

bool read_tensor(call *c, PyObject *tensor, aw_tensor *view) {
    strided t;
    return tensor == Py_None || (read_strided(c, tensor, &t) && fold(&t, t.shape.rank, view));
}

/* [..., N, a row's bytes] becomes [..., N, columns], dense as the library wants it. */
static bool widen_packed(int64_t columns, aw_tensor *view) {
    const int last = view->rank - 1;
    const int64_t rows = view->shape[last - 1];
    int64_t bytes = 1;
    for (int d = last; d >= 0 && bytes > 0; d--) {
        if (view->shape[d] > 1 && view->stride[d] != bytes) {
            return false;
        }
        bytes *= view->shape[d];
    }
    if (aw_packed_bytes((aw_dtype)view->dtype, rows, columns) != rows * view->shape[last]) {
        return false;
    }
    view->shape[last] = columns;
    view->stride[0] = rows * columns;
    view->stride[last - 1] = columns;
    view->stride[last] = 1;
    return true;
}

/* [E, 2, rows, columns] becomes gate's and up's [E, rows, columns]. */
static bool split_scales(strided *t, aw_tensor *gate, aw_tensor *up) {
    const int64_t apart = t->strides.sizes[1] * aw_dtype_bytes(t->dtype);
    if (!up || t->shape.sizes[1] != 2) {
        return false;
    }
    t->shape.sizes[1] = 1;
    if (!fold(t, 3, gate)) {
        return false;
    }
    *up = *gate;
    if (gate->data) {
        up->data = (char *)gate->data + apart;
        up->bytes = gate->bytes > apart ? gate->bytes - apart : 0;
    }
    return true;
}

static bool read_scales(call *c, PyObject *weight, aw_tensor *scales, aw_tensor *up_scales) {
    PyObject *tensor = PyObject_GetAttr(weight, names._scales);
    strided t;
    const bool read =
        tensor && read_strided(c, tensor, &t) &&
        (t.shape.rank == 4 ? split_scales(&t, scales, up_scales) : fold(&t, t.shape.rank, scales));
    Py_XDECREF(tensor);
    return read;
}

static bool read_quantised(call *c, PyObject *weight, aw_tensor *view, aw_tensor *scales,
                           aw_tensor *up_scales) {
    int64_t code = 0;
    int64_t columns = 0;
    if (!(take_integer(PyObject_GetAttr(weight, names._code), &code) && code == (int32_t)code &&
          aw_is_quantised((int32_t)code) &&
          take_integer(PyObject_GetAttr(weight, names._columns), &columns))) {
        return false;
    }
    PyObject *values = PyObject_GetAttr(weight, names._values);
    strided t;
    const bool read = values && read_strided_as(c, values, (aw_dtype)code, &t) &&
                      t.shape.rank >= 2 && fold(&t, t.shape.rank, view);
    Py_XDECREF(values);
    return read && (!aw_format_of((int32_t)code)->packed || widen_packed(columns, view)) &&
           (!aw_needs_scales((int32_t)code) || read_scales(c, weight, scales, up_scales));
}

bool read_weight(call *c, PyObject *weight, aw_tensor *view, aw_tensor *scales,
                 aw_tensor *up_scales) {
    if (scales && c->first &&
        PyType_IsSubtype(Py_TYPE(weight), (PyTypeObject *)torch.WeightParts)) {
        return read_quantised(c, weight, view, scales, up_scales);
    }
    return read_tensor(c, weight, view);
}

bool read_rows(call *c, PyObject *tensor, aw_tensor *view, extent *shape) {
    strided t;
    if (!read_strided(c, tensor, &t)) {
        return false;
    }
    *shape = t.shape;
    return fold(&t, 2, view);
}

static PyObject *new_empty_of_type(PyObject *like, PyObject *const *sizes, int rank,
                                   aw_dtype dtype) {
    PyObject *method = PyObject_GetAttr(like, names.new_empty);
    PyObject *arguments = method ? tuple_of(sizes, rank) : NULL;
    PyObject *keywords = arguments ? PyDict_New() : NULL;
    const bool typed = keywords && PyDict_SetItem(keywords, names.dtype, torch_dtype(dtype)) == 0;
    PyObject *tensor = typed ? PyObject_Call(method, arguments, keywords) : NULL;
    Py_XDECREF(keywords);
    Py_XDECREF(arguments);
    Py_XDECREF(method);
    return tensor;
}

/* PyTorch parses separate sizes much sooner than a tuple of them. There is at least one. */
static PyObject *new_empty(const call *c, const extent *shape, aw_dtype dtype) {
    PyObject *s[MOST_DIMENSIONS] = {0};
    int made = 0;
    while (made < shape->rank && (s[made] = PyLong_FromLongLong(shape->sizes[made]))) {
        made++;
    }
    PyObject *tensor = NULL;
    if (made == shape->rank && dtype == c->first_dtype) {
        _Static_assert(MOST_DIMENSIONS == 8, "the first NULL ends the arguments");
        tensor = PyObject_CallMethodObjArgs(c->first, names.new_empty, s[0], s[1], s[2], s[3], s[4],
                                            s[5], s[6], s[7], NULL);
    } else if (made == shape->rank) {
        tensor = new_empty_of_type(c->first, s, made, dtype);
    }
    for (int d = 0; d < made; d++) {
        Py_DECREF(s[d]);
    }
    return tensor;
}

/* From PyTorch's allocator, which reuses memory only for later work on the current stream. */
static PyObject *allocate(const call *c, const extent *shape, aw_dtype dtype, void **data) {
    PyObject *tensor = new_empty(c, shape, dtype);
    /* Inside a transform of torch.func, even a new tensor may have no memory of its own. */
    if (tensor && !take_address(call_method(tensor, names.data_ptr), data)) {
        Py_CLEAR(tensor);
        decline(c);
    }
    return tensor;
}

static bool add_new_result(call *c, strided *t) {
    PyObject *tensor = allocate(c, &t->shape, t->dtype, &t->data);
    if (!tensor) {
        return false;
    }
    c->results[c->result_count++] = tensor;
    int64_t elements = 1;
    for (int d = t->shape.rank - 1; d >= 0; d--) {
        t->strides.sizes[d] = elements;
        elements *= t->shape.sizes[d] > 0 ? t->shape.sizes[d] : 1;
    }
    t->bytes = t->data ? elements * aw_dtype_bytes(t->dtype) : 0;
    return true;
}

static bool may_overwrite(PyObject *tensor) {
    return is_false(call_method(tensor, names.is_inference)) ||
           (!PyErr_Occurred() && is_true(PyObject_CallNoArgs(torch.is_inference_mode_enabled)));
}

static bool add_given_result(call *c, PyObject *given, const extent *shape, strided *t) {
    if (!read_strided(c, given, t) || !is_same_extent(&t->shape, shape) ||
        !(c->dispatched || may_overwrite(given))) {
        return false;
    }
    c->results[c->result_count++] = Py_NewRef(given);
    c->overwritten = c->dispatched ? NULL : given;
    return true;
}

bool add_result(call *c, PyObject *given, const extent *shape, aw_dtype dtype, int rank,
                aw_tensor *view) {
    strided t = {.dtype = dtype, .shape = *shape};
    return (given == Py_None ? add_new_result(c, &t) : add_given_result(c, given, shape, &t)) &&
           fold(&t, rank, view);
}

static bool read_stream(const call *c, aw_stream *stream) {
    if (c->device == CPU_DEVICE) {
        return true;
    }
    PyObject *index = PyLong_FromLongLong(c->device);
    const bool read =
        index &&
        take_address(PyObject_CallFunctionObjArgs(torch.current_stream, index, NULL), stream);
    Py_XDECREF(index);
    return read;
}

/* The Python code can name the wrong argument as the caller knows it. */
static bool check(const call *c, aw_status status) {
    if (status != AW_OK && (c->dispatched || status != AW_INVALID_ARGUMENT)) {
        raise_status(status);
    }
    return status == AW_OK;
}

/* False if PyTorch failed. Otherwise `status` is the library's. */
static bool launch(const call *c, aw_context *context, const operation *op, const void *desc,
                   int64_t bytes, aw_status *status) {
    aw_stream stream = NULL;
    if (!read_stream(c, &stream)) {
        return false;
    }
    PyObject *workspace = NULL;
    void *memory = NULL;
    if (bytes > 0) {
        const int64_t element = aw_max(aw_dtype_bytes(c->first_dtype), 1);
        const extent length = {1, {(bytes + element - 1) / element}};
        workspace = allocate(c, &length, c->first_dtype, &memory);
        if (!workspace) {
            return false;
        }
    }
    /* A launch too can wait, when the GPU's queue is full. */
    PyThreadState *thread = PyEval_SaveThread();
    *status = op->run(context, desc, memory, bytes, stream);
    PyEval_RestoreThread(thread);
    Py_XDECREF(workspace);
    return true;
}

/* Asking for the workspace's size costs as much as planning the call, so the size that a call of
 * the same shapes needed is tried first. The library refuses too little before it writes anything.
 * The GIL guards the table. */
static bool run_in(const call *c, aw_context *context, const operation *op, const void *desc) {
    static struct hint {
        uint64_t signature;
        int64_t bytes;
    } hints[256];
    const uint64_t signature = mix(mix(c->signature, (uintptr_t)op), (uintptr_t)context);
    struct hint *hint = &hints[signature >> 56];
    aw_status status = AW_INVALID_ARGUMENT;
    if (hint->signature == signature && !launch(c, context, op, desc, hint->bytes, &status)) {
        return false;
    }
    if (status == AW_INVALID_ARGUMENT) {
        int64_t bytes = 0;
        if (op->workspace_size && !check(c, op->workspace_size(context, desc, &bytes))) {
            return false;
        }
        *hint = (struct hint){signature, bytes};
        if (!launch(c, context, op, desc, bytes, &status)) {
            return false;
        }
    }
    return check(c, status);
}

bool run_call(call *c, const operation *op, const void *desc) {
    PyObject *capsule = context_capsule(c->device);
    const bool ran = capsule && run_in(c, PyCapsule_GetPointer(capsule, NULL), op, desc);
    Py_XDECREF(capsule);
    if (!ran || !c->overwritten) {
        return ran;
    }
    PyObject *none = PyObject_CallFunctionObjArgs(torch.increment_version, c->overwritten, NULL);
    Py_XDECREF(none);
    return none != NULL;
}

PyObject *end_call(call *c, bool succeeded) {
    PyObject *answer = NULL;
    if (succeeded) {
        answer =
            c->result_count == 1 ? Py_NewRef(c->results[0]) : tuple_of(c->results, c->result_count);
    } else if (!PyErr_Occurred() && c->dispatched) {
        PyErr_SetString(PyExc_ValueError, "anywarp: the operator cannot take these tensors; the "
                                          "function of the same job in anywarp says why");
    } else if (!PyErr_Occurred()) {
        answer = Py_NewRef(Py_None);
    }
    for (int i = 0; i < c->result_count; i++) {
        Py_DECREF(c->results[i]);
    }
    return answer;
}
