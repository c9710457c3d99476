/* The contexts, each made at its first use. */
#ifndef AW_PYTHON_CONTEXTS_H
#define AW_PYTHON_CONTEXTS_H

#include "torch_api.h"

enum { CPU_DEVICE = -1 }; /* as Tensor.get_device() has it */

/* A new reference to a nameless capsule that holds the device's context, or NULL with an error. */
PyObject *context_capsule(int64_t device);

/* The module's functions of these names. Each mode has its own contexts. */
PyObject *is_batch_invariant(PyObject *module, PyObject *unused);
PyObject *set_batch_invariant(PyObject *module, PyObject *mode);

/* In a forked child, which has none of its parent's threads. */
void forget_contexts(void);

/* Sets the Python error for the library's latest failure. */
void raise_status(aw_status status);

#endif
