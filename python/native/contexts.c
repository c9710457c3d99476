#include "contexts.h"

#include <stdlib.h>
#include <string.h>

/* Threads may differ in torch.get_num_threads(), so several pools are kept, but not all ever. */
enum { MOST_CPU_CONTEXTS = 4, MOST_CPU_THREADS = 1024 };

/* By GPU index or by count of threads, and by mode. The GIL guards them. They are never freed: at
 * exit the driver may be gone, and a daemon thread may be in a call. */
static PyObject *gpu_contexts, *cpu_contexts;

static aw_invariance invariance; /* the default until it is set or first needed */

static bool settle_invariance(void) {
    const char *value =
        invariance == AW_INVARIANCE_DEFAULT ? getenv("ANYWARP_BATCH_INVARIANT") : NULL;
    if (value && *value && strcmp(value, "0") != 0 && strcmp(value, "1") != 0) {
        PyErr_Format(PyExc_ValueError, "anywarp: ANYWARP_BATCH_INVARIANT is '%.100s', not 0 or 1",
                     value);
        return false;
    }
    if (invariance == AW_INVARIANCE_DEFAULT) {
        invariance = value && *value == '1' ? AW_INVARIANCE_ON : AW_INVARIANCE_OFF;
    }
    return true;
}

PyObject *is_batch_invariant(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    return settle_invariance() ? PyBool_FromLong(invariance == AW_INVARIANCE_ON) : NULL;
}

PyObject *set_batch_invariant(PyObject *module, PyObject *mode) {
    (void)module;
    invariance = mode == Py_True ? AW_INVARIANCE_ON : AW_INVARIANCE_OFF;
    return Py_NewRef(Py_None);
}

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
    if (!settle_invariance()) {
        return NULL;
    }
    options.batch_invariant = invariance;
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
    const int64_t number =
        2 * (on_cpu ? options.cpu_threads : device) + (invariance == AW_INVARIANCE_ON);
    PyObject *key = *table ? PyLong_FromLongLong(number) : NULL;
    PyObject *capsule = key ? find_or_create(*table, key, &options) : NULL;
    Py_XDECREF(key);
    return capsule;
}
