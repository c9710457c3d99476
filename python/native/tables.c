#include "tables.h"

#include <string.h>

static const struct enumerator {
    const char *type, *name;
    int value;
} enumerators[] = {
#include "enumerators.inc" /* which the build takes from anywarp.h */
};

/* Not by tolower, which follows the locale. */
static bool is_called(const struct enumerator *e, const char *text, Py_ssize_t length) {
    const char *name = e->name + strlen("AW_");
    Py_ssize_t i = 0;
    while (name[i] && text[i] == name[i] + (name[i] >= 'A' && name[i] <= 'Z' ? 'a' - 'A' : 0)) {
        i++;
    }
    return !name[i] && i == length;
}

int find_enumerator(const char *type, PyObject *name) {
    Py_ssize_t length = 0;
    const char *text = PyUnicode_Check(name) ? PyUnicode_AsUTF8AndSize(name, &length) : NULL;
    for (size_t i = 0; text && i < sizeof enumerators / sizeof enumerators[0]; i++) {
        if (is_called(&enumerators[i], text, length) && strcmp(enumerators[i].type, type) == 0) {
            return enumerators[i].value;
        }
    }
    return -1;
}

static PyObject *enumerator_at(int index) {
    const struct enumerator *e = &enumerators[index];
    return Py_BuildValue("(ssi)", e->type, e->name, e->value);
}

static PyObject *format_at(int code) {
    const aw_format *f = aw_format_of(code);
    return Py_BuildValue("{si ss sN sN si si si}", "code", code, "name", f->name, "packed",
                         PyBool_FromLong(f->packed), "ordered", PyBool_FromLong(f->ordered),
                         "block_rows", f->block_rows, "block_columns", f->block_columns,
                         "row_multiple", f->row_multiple);
}

static bool add_table(PyObject *module, const char *name, int count, PyObject *(*entry_at)(int)) {
    PyObject *table = PyTuple_New(count);
    bool filled = table != NULL;
    for (int i = 0; filled && i < count; i++) {
        PyObject *entry = entry_at(i);
        filled = entry && PyTuple_SetItem(table, i, entry) == 0;
    }
    const bool added = filled && PyModule_AddObjectRef(module, name, table) == 0;
    Py_XDECREF(table);
    return added;
}

bool add_tables(PyObject *module) {
    return add_table(module, "enumerators", sizeof enumerators / sizeof enumerators[0],
                     enumerator_at) &&
           add_table(module, "formats", aw_format_count, format_at);
}
