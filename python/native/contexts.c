#include "contexts.h"

/* Threads may differ in torch.get_num_threads(), so several pools are kept, but not all ever. */
enum { MOST_CPU_CONTEXTS = 4, MOST_CPU_THREADS = 1024 };

/* By GPU index, and by count of threads. The GIL guards them. They are never freed: at exit the
 * driver may be gone, and a daemon thread may be in a call. */
static PyObject *gpu_contexts, *cpu_contexts;

void forget_contexts(void) { gpu_contexts = cpu_contexts = NULL; }

void raise_status(aw_status status) {
    const char *advice = status == AW_NO_DEVICE ? ". `anywarp probe` says more; pip builds the GPU "
                                                  "kernels where it finds nvcc or the CoreX SDK"
                                                : "";
    PyErr_Format(status == AW_INVALID_ARGUMENT ? PyExc_ValueError : PyExc_RuntimeError,
                 "anywarp: %s%s", aw_last_error(), advice);
}

static void destroy(PyObject *capsule) { aw_context_destroy(PyCapsule_GetPointer(capsule, NULL)); }

static PyObject *create(const aw_context_options *options) {
    aw_context *context = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const aw_status status = aw_context_create(options, &context);
    PyEval_RestoreThread(thread);
    if (status != AW_OK) {
        raise_status(status);
        return NULL;
    }
    PyObject *capsule = PyCapsule_New(context, NULL, destroy);
    if (!capsule) {
        aw_context_destroy(context);
    }
    return capsule;
}

static PyObject *find_or_create(PyObject *table, PyObject *key, const aw_context_options *options) {
    PyObject *found = PyDict_GetItem(table, key);
    if (found) {
        return Py_NewRef(found);
    }
    PyObject *made = create(options);
    if (!made) {
        return NULL;
    }
    found = PyDict_GetItem(table, key); /* another thread may have been quicker */
    if (found) {
        Py_DECREF(made);
        return Py_NewRef(found);
    }
    if (options->device == AW_DEVICE_CPU && PyDict_Size(table) >= MOST_CPU_CONTEXTS) {
        PyDict_Clear(table); /* a running call holds its own reference */
    }
    if (PyDict_SetItem(table, key, made) < 0) {
        Py_CLEAR(made);
    }
    return made;
}

PyObject *context_capsule(int64_t device) {
    aw_context_options options = AW_INIT(aw_context_options);
    const bool on_cpu = device == CPU_DEVICE;
    if (on_cpu) {
        int64_t threads = 0;
        if (!take_integer(PyObject_CallNoArgs(torch.get_num_threads), &threads)) {
            return NULL;
        }
        options.device = AW_DEVICE_CPU;
        options.cpu_threads = threads < MOST_CPU_THREADS ? threads : MOST_CPU_THREADS;
    } else {
        options.device = AW_DEVICE_GPU;
        options.device_index = (int32_t)device;
    }
    PyObject **table = on_cpu ? &cpu_contexts : &gpu_contexts;
    if (!*table) {
        *table = PyDict_New();
    }
    PyObject *key = *table ? PyLong_FromLongLong(on_cpu ? options.cpu_threads : device) : NULL;
    PyObject *capsule = key ? find_or_create(*table, key, &options) : NULL;
    Py_XDECREF(key);
    return capsule;
}
