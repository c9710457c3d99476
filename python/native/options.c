#include "options.h"

#include "option_fields.h"
#include "tables.h"

#include <float.h>
#include <math.h>

/* A reader gives a setting's number, or NaN to decline it. The library reads 0 as a field's
 * default, so no other value may give 0. */
static const double declined = (double)NAN;

static double as_score(PyObject *value) {
    const int code = find_enumerator("aw_score", value);
    return code >= 0 ? code : declined;
}

static double as_activation(PyObject *value) {
    const int code = find_enumerator("aw_activation", value);
    return code > AW_IDENTITY ? code : declined;
}

static double as_flag(PyObject *value) { return PyBool_Check(value) ? value == Py_True : declined; }

static double as_opposite(PyObject *value) { return 1 - as_flag(value); }

static double as_count(PyObject *value) {
    int overflow = 0;
    const long count = PyLong_CheckExact(value) ? PyLong_AsLongAndOverflow(value, &overflow) : 0;
    return count >= 1 && count <= INT32_MAX ? (double)count : declined;
}

static double as_real(PyObject *value) {
    int overflow = 0;
    const double number = PyFloat_CheckExact(value) ? PyFloat_AsDouble(value)
                          : PyLong_CheckExact(value)
                              ? (double)PyLong_AsLongAndOverflow(value, &overflow)
                              : declined;
    const bool is_normal = fabs(number) >= (double)FLT_MIN && fabs(number) <= (double)FLT_MAX;
    return !overflow && (is_normal || number == 0) ? number : declined;
}

static double as_nonzero(PyObject *value) {
    const double number = as_real(value);
    return number != 0 ? number : declined;
}

static double as_limit(PyObject *value) {
    const bool is_none = value == Py_None ||
                         (PyFloat_CheckExact(value) && PyFloat_AsDouble(value) == (double)INFINITY);
    return is_none ? 0 : as_nonzero(value);
}

static double as_rounding(PyObject *value) {
    const aw_dtype dtype = value == Py_None ? AW_F32 : dtype_of(value);
    return dtype == AW_F32 ? 0 : dtype != AW_DTYPE_NONE ? (double)dtype : declined;
}

#define as_tensor NULL /* which is no number */

typedef struct field {
    const char *text;
    double (*read)(PyObject *value);
    size_t offset;
    aw_dtype type; /* of the member */
    PyObject *name;
} field;

// clang-format off
#define FIELD(desc, name, read, member) \
    {#name, read, offsetof(desc, member), _Generic(((desc *)NULL)->member, \
        int32_t: AW_I32, int64_t: AW_I64, float: AW_F32, aw_tensor: AW_DTYPE_NONE), NULL},
// clang-format on
#define ROUTING_FIELD(...) FIELD(aw_router_desc, __VA_ARGS__)
#define MLP_FIELD(...) FIELD(aw_mlp_desc, __VA_ARGS__)
static field routing_fields[] = {ROUTING_FIELDS(ROUTING_FIELD){0}};
static field mlp_fields[] = {MLP_FIELDS(MLP_FIELD){0}};

static bool intern(field *f) {
    while (f->text && (f->name = PyUnicode_InternFromString(f->text))) {
        f++;
    }
    return !f->text;
}

bool load_option_names(void) { return intern(routing_fields) && intern(mlp_fields); }

static bool read_setting(PyObject *value, const field *f, void *member) {
    const double number = f->read(value);
    if (isnan(number)) {
        return false;
    }
    if (f->type == AW_I32) {
        *(int32_t *)member = (int32_t)number;
    } else if (f->type == AW_I64) {
        *(int64_t *)member = (int64_t)number;
    } else {
        *(float *)member = (float)number;
    }
    return true;
}

static bool read_fields(call *c, PyObject *options, const field *fields, char *desc) {
    bool read = PyTuple_Check(options);
    Py_ssize_t count = 0;
    for (; read && fields[count].text; count++) {
        const field *f = &fields[count];
        void *member = desc + f->offset;
        PyObject *value = PyObject_GetAttr(options, f->name);
        read = value && (f->read ? read_setting(value, f, member) : read_tensor(c, value, member));
        Py_XDECREF(value);
    }
    /* Autograd would not see a tensor inside a tuple. It does see an operator's. */
    c->needs_node = false;
    return (read && count == PyTuple_Size(options)) || decline(c);
}

bool read_routing(call *c, PyObject *routing, aw_router_desc *room, const aw_router_desc **desc) {
    if (routing == Py_None) {
        return true;
    }
    *room = (aw_router_desc)AW_INIT(aw_router_desc);
    *desc = room;
    return read_fields(c, routing, routing_fields, (char *)room);
}

bool read_mlp(call *c, PyObject *mlp, aw_mlp_desc *room, const aw_mlp_desc **desc) {
    if (mlp == Py_None) {
        return true;
    }
    *room = (aw_mlp_desc)AW_INIT(aw_mlp_desc);
    *desc = room;
    return read_fields(c, mlp, mlp_fields, (char *)room);
}

static bool is_fp8(PyObject *weight) {
    int64_t code = 0;
    return take_integer(PyObject_GetAttr(weight, names._code), &code) && aw_is_fp8((int32_t)code);
}

/* Borrowed from the weight: None, the name of a dynamic scaling, or a static scale. */
static PyObject *allowed_by(PyObject *weight) {
    PyObject *allowed = PyObject_GetAttr(weight, names._activations);
    Py_XDECREF(allowed);
    return allowed;
}

bool read_fp8_activations(call *c, PyObject *const *weights, int required, int count,
                          const aw_mlp_desc *mlp, aw_fp8_desc *room, const aw_fp8_desc **desc) {
    PyObject *allowed[2] = {Py_None, Py_None};
    for (int i = 0; i < count; i++) {
        const bool quantised =
            PyType_IsSubtype(Py_TYPE(weights[i]), (PyTypeObject *)torch.WeightParts);
        PyObject *own = quantised ? allowed_by(weights[i]) : Py_None;
        if (!own || (own == Py_None && (i < required || (quantised && is_fp8(weights[i]))))) {
            return !PyErr_Occurred();
        }
        if (i < required) {
            allowed[i] = own;
        }
    }
    *room = (aw_fp8_desc)AW_INIT(aw_fp8_desc);
    room->scaling = AW_PER_128;
    *desc = room;
    bool read = true;
    if (PyUnicode_Check(allowed[0])) {
        room->scaling = find_enumerator("aw_fp8_scaling", allowed[0]);
    } else if (!PyUnicode_Check(allowed[1]) && !(mlp && mlp->weight_on_input)) {
        room->scaling = AW_STATIC;
        read = read_tensor(c, allowed[0], &room->x_scale) &&
               read_tensor(c, allowed[1], &room->down_scale);
        c->needs_node = false; /* as in read_fields */
    }
    c->signature = mix(c->signature, (uint64_t)room->scaling);
    return read;
}
