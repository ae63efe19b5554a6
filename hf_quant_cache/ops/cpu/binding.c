/* The Python module. Tensors arrive as DLPack capsules, which need no link to libtorch and carry the true shapes,
 * strides and dtypes. All of those are checked here, before a kernel touches memory. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <string.h>

#include "kernels.h"

/* The start of DLPack's `DLManagedTensor`. */
typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;

enum { DEVICE_CPU = 1, DEVICE_PINNED = 3 };
enum { TYPE_INT = 0, TYPE_UINT = 1, TYPE_FLOAT = 2, TYPE_BFLOAT = 4, TYPE_BOOL = 6 };
enum { ANY = -1 };

static const Kernels *kernels = &portable_kernels;

#define REQUIRE(condition, ...) \
    do { \
        if (!(condition)) { \
            PyErr_Format(PyExc_ValueError, __VA_ARGS__); \
            return 0; \
        } \
    } while (0)

static const Tensor *open_tensor(PyObject *capsule, const char *name) {
    REQUIRE(PyCapsule_IsValid(capsule, "dltensor"), "%s must be a DLPack capsule", name);
    const Tensor *tensor = PyCapsule_GetPointer(capsule, "dltensor");
    REQUIRE(tensor->device_type == DEVICE_CPU || tensor->device_type == DEVICE_PINNED, "%s must be on the CPU", name);
    REQUIRE(tensor->lanes == 1 && (tensor->strides || tensor->ndim == 0), "%s has an unknown layout", name);
    return tensor;
}

static bool has_type(const Tensor *tensor, int code, int bits) {
    return tensor->type_code == code && tensor->bits == bits;
}
static void *data_of(const Tensor *tensor) { return tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL; }

static bool check_shape(const Tensor *tensor, const char *name, int ndim, const int64_t *shape) {
    REQUIRE(tensor->ndim == ndim, "%s must have %d axes, got %d", name, ndim, tensor->ndim);
    for (int axis = 0; axis < ndim; axis++)
        REQUIRE(shape[axis] == ANY || tensor->shape[axis] == shape[axis], "axis %d of %s must be %lld long, got %lld",
                axis, name, (long long)shape[axis], (long long)tensor->shape[axis]);
    return true;
}

static bool check_contiguous(const Tensor *tensor, const char *name, int code, int bits, int ndim,
                             const int64_t *shape) {
    REQUIRE(has_type(tensor, code, bits), "%s has the wrong dtype", name);
    if (!check_shape(tensor, name, ndim, shape)) return false;
    int64_t stride = 1;
    bool contiguous = true;
    for (int axis = ndim - 1; axis >= 0; stride *= tensor->shape[axis--])
        contiguous &= tensor->shape[axis] == 1 || tensor->strides[axis] == stride;
    REQUIRE(stride == 0 || (contiguous && tensor->data), "%s must be contiguous", name);
    return true;
}

static bool open_array(Array *array, PyObject *capsule, const char *name, const int64_t shape[4], bool may_be_bool) {
    const Tensor *tensor = open_tensor(capsule, name);
    if (!tensor || !check_shape(tensor, name, 4, shape)) return false;
    if (has_type(tensor, TYPE_FLOAT, 32)) array->element = ELEMENT_F32;
    else if (has_type(tensor, TYPE_FLOAT, 16)) array->element = ELEMENT_F16;
    else if (has_type(tensor, TYPE_BFLOAT, 16)) array->element = ELEMENT_BF16;
    else if (has_type(tensor, TYPE_BOOL, 8) && may_be_bool) array->element = ELEMENT_BOOL;
    else REQUIRE(false, "%s has the wrong dtype: it must be float32, bfloat16 or float16", name);
    memcpy(array->shape, tensor->shape, sizeof array->shape);
    const bool is_empty = !array->shape[0] || !array->shape[1] || !array->shape[2] || !array->shape[3];
    REQUIRE(is_empty || (tensor->data && (array->shape[3] == 1 || tensor->strides[3] == 1)),
            "the last axis of %s must be contiguous", name);
    array->data = is_empty ? NULL : data_of(tensor);
    for (int axis = 0; axis < 3; axis++)
        array->byte_stride[axis] = array->shape[axis] == 1 ? 0 : tensor->strides[axis] * (tensor->bits / 8);
    return true;
}

/* The first plane settles the place's pages, heads and tiles, and the second must agree. */
static bool open_plane(Place *place, Plane *plane, PyObject *arguments) {
    PyObject *codes_capsule, *scales_capsule;
    int type;
    if (!PyArg_ParseTuple(arguments, "OOiii", &codes_capsule, &scales_capsule, &type, &plane->width, &plane->rotation))
        return false;
    REQUIRE(type >= CODE_INT8 && type <= CODE_INT4, "unknown code type %d", type);
    REQUIRE(plane->width > 0 && plane->width <= MAX_WIDTH, "a head must be 1 to %d wide", MAX_WIDTH);
    plane->type = (CodeType)type;
    const int per_byte = type == CODE_INT4 ? 2 : 1, rotation = plane->rotation;
    plane->row_bytes = (plane->width + TILE * per_byte - 1) / (TILE * per_byte) * TILE;
    plane->padded_width = plane->row_bytes * per_byte;
    REQUIRE(rotation > 0 && MAX_ROTATION % rotation == 0 && plane->width % rotation == 0,
            "a rotation must divide both %d and the width", MAX_ROTATION);

    const Tensor *codes = open_tensor(codes_capsule, "codes");
    const int64_t shape[] = {place->pages, place->heads, place->tiles_per_page, TILE * plane->row_bytes};
    if (!codes || !check_contiguous(codes, "codes", TYPE_UINT, 8, 4, shape)) return false;
    place->pages = codes->shape[0], place->heads = codes->shape[1], place->tiles_per_page = codes->shape[2];
    REQUIRE(place->heads > 0 && place->tiles_per_page > 0, "codes must have at least one head and one tile");
    plane->codes = data_of(codes);

    const Tensor *scales = open_tensor(scales_capsule, "scales");
    if (!scales) return false;
    if (scales->type_code == TYPE_FLOAT) {
        plane->head_scales = data_of(scales);
        return check_contiguous(scales, "scales", TYPE_FLOAT, 32, 2, (int64_t[]){place->heads, 2});
    }
    plane->token_scales = data_of(scales);
    const int64_t scales_shape[] = {place->pages, place->heads, place->tiles_per_page, TILE};
    return check_contiguous(scales, "scales", TYPE_INT, 32, 4, scales_shape);
}

static bool open_overlay(Place *place, PyObject *arguments) {
    PyObject *rows_capsule, *marks_capsule;
    REQUIRE(PyTuple_Check(arguments), "the overlay must be a tuple");
    if (!PyArg_ParseTuple(arguments, "OO", &rows_capsule, &marks_capsule)) return false;
    REQUIRE(!place->table && place->keys.token_scales && place->values.token_scales,
            "an overlay needs dynamic scales and no table");
    const int64_t shape[] = {place->pages, place->heads, CENTRE_ROW + 1,
                             place->keys.padded_width + place->values.padded_width};
    const Tensor *rows = open_tensor(rows_capsule, "overlay");
    if (!rows || !check_contiguous(rows, "overlay", TYPE_FLOAT, 16, 4, shape)) return false;
    const Tensor *marks = open_tensor(marks_capsule, "marks");
    if (!marks || !check_contiguous(marks, "marks", TYPE_INT, 32, 3, (int64_t[]){place->pages, place->heads, 2}))
        return false;
    place->marks = data_of(marks), place->keys.overlay = data_of(rows);
    place->values.overlay = place->keys.overlay + place->keys.padded_width;
    return true;
}

static int open_place(PyObject *arguments, void *target) {
    Place *place = target;
    PyObject *keys, *values, *end, *table, *overlay;
    long long reach, origin, columns;
    *place = (Place){.pages = ANY, .heads = ANY, .tiles_per_page = ANY};
    REQUIRE(PyTuple_Check(arguments), "the place must be a tuple");
    if (!PyArg_ParseTuple(arguments, "O!O!OLLLOiO", &PyTuple_Type, &keys, &PyTuple_Type, &values, &end, &reach, &origin,
                          &columns, &table, &place->threads, &overlay))
        return 0;
    if (!open_plane(place, &place->keys, keys) || !open_plane(place, &place->values, values)) return 0;
    REQUIRE((reach | origin | columns) >> 40 == 0, "a span's reach, origin and columns must be 0 to 2**40");
    REQUIRE(place->threads > 0, "there must be at least one thread");
    place->reach = reach, place->origin = origin, place->columns = columns, place->batch = place->pages;

    if (table != Py_None) {
        const Tensor *tensor = open_tensor(table, "table");
        if (!tensor || !check_contiguous(tensor, "table", TYPE_INT, 32, 2, (int64_t[]){ANY, ANY})) return 0;
        REQUIRE(tensor->shape[1] > 0, "table must have at least one column");
        place->table = data_of(tensor), place->batch = tensor->shape[0], place->table_width = tensor->shape[1];
    }
    if (overlay != Py_None && place->pages > 0 && !open_overlay(place, overlay)) return 0;
    if (PyLong_Check(end)) {
        place->end = PyLong_AsLongLong(end);
        return !PyErr_Occurred();
    }
    const Tensor *tensor = open_tensor(end, "end");
    if (!tensor || !check_contiguous(tensor, "end", TYPE_INT, 64, tensor->ndim > 0, &place->batch)) return 0;
    place->ends = data_of(tensor), place->ends_step = tensor->ndim;
    return 1;
}

/* `capsules` are two Nones, or keys and values [batch, heads, tokens, width]. */
static bool open_pair(Array pair[2], PyObject *capsules[2], const Place *place, int64_t tokens) {
    if (capsules[0] == Py_None && capsules[1] == Py_None) return true;
    return open_array(&pair[0], capsules[0], "keys", (int64_t[]){place->batch, place->heads, tokens, place->keys.width},
                      false) &&
           open_array(&pair[1], capsules[1], "values",
                      (int64_t[]){place->batch, place->heads, pair[0].shape[2], place->values.width}, false);
}

static PyObject *transfer(PyObject *module, PyObject *arguments) {
    Place place;
    PyObject *new_capsules[2], *history_capsules[2];
    Array new_states[2] = {{0}}, history[2] = {{0}};
    if (!PyArg_ParseTuple(arguments, "O&OOOO", open_place, &place, &new_capsules[0], &new_capsules[1],
                          &history_capsules[0], &history_capsules[1]) ||
        !open_pair(new_states, new_capsules, &place, ANY) ||
        !open_pair(history, history_capsules, &place, place.columns))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    kernels->transfer(&place, new_states, history);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *scatter(PyObject *module, PyObject *arguments) {
    Place place;
    PyObject *slots_capsule, *keys, *values;
    Array states[2];
    if (!PyArg_ParseTuple(arguments, "O&OOO", open_place, &place, &slots_capsule, &keys, &values)) return NULL;
    const Tensor *slots = open_tensor(slots_capsule, "slots");
    if (!slots || !check_contiguous(slots, "slots", TYPE_INT, 64, 1, (int64_t[]){ANY}) ||
        !open_array(&states[0], keys, "keys", (int64_t[]){1, slots->shape[0], place.heads, place.keys.width}, false) ||
        !open_array(&states[1], values, "values", (int64_t[]){1, slots->shape[0], place.heads, place.values.width},
                    false))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    kernels->scatter(&place, data_of(slots), states);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

/* `capsule` is None, or float32 [heads]. */
static bool open_per_head(const float **numbers, PyObject *capsule, const char *name, int64_t heads) {
    if (capsule == Py_None) return true;
    const Tensor *tensor = open_tensor(capsule, name);
    if (!tensor || !check_contiguous(tensor, name, TYPE_FLOAT, 32, 1, &heads)) return false;
    *numbers = data_of(tensor);
    return true;
}

static PyObject *attend(PyObject *module, PyObject *arguments) {
    Place place;
    Attention attention = {0};
    PyObject *query, *mask, *sinks, *qk_scale, *v_scale, *output;
    if (!PyArg_ParseTuple(arguments, "O&OOffOOOO", open_place, &place, &query, &mask, &attention.scale,
                          &attention.softcap, &sinks, &qk_scale, &v_scale, &output) ||
        !open_array(&attention.query, query, "query", (int64_t[]){place.batch, ANY, ANY, place.keys.width}, false))
        return NULL;
    int64_t heads = attention.query.shape[1], steps = attention.query.shape[2];
    REQUIRE(heads % place.heads == 0, "the query's heads must be a multiple of the stored heads");
    if (!open_array(&attention.output, output, "output", (int64_t[]){place.batch, steps, heads, place.values.width},
                    false))
        return NULL;
    if (mask != Py_None) {
        if (!open_array(&attention.mask, mask, "mask", (int64_t[]){ANY, ANY, ANY, place.columns}, true)) return NULL;
        for (int axis = 0; axis < 3; axis++)
            REQUIRE(attention.mask.shape[axis] == 1 || attention.mask.shape[axis] == attention.query.shape[axis],
                    "axis %d of mask must be 1 or match the query", axis);
    }
    if (!open_per_head(&attention.sinks, sinks, "sinks", heads) ||
        !open_per_head(&attention.qk_scales, qk_scale, "qk_scale", heads) ||
        !open_per_head(&attention.v_scales, v_scale, "v_scale", heads))
        return NULL;
    REQUIRE((!attention.qk_scales || place.keys.head_scales) && (!attention.v_scales || place.values.head_scales),
            "qk_scale and v_scale need static scales");
    bool succeeded;
    Py_BEGIN_ALLOW_THREADS
    succeeded = kernels->attend(&place, &attention);
    Py_END_ALLOW_THREADS
    if (!succeeded) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

/* The build of that name if this processor can run it; else, and for NULL, the fastest one that it can. */
static const Kernels *choose_kernels(const char *name) {
    const Kernels *usable[3] = {&portable_kernels};
    int count = 1;
#if defined(__x86_64__)
    /* Every processor with AVX2 and FMA has F16C, and every one with VNNI and VL has BW and DQ. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable[count++] = &avx2_kernels;
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl")) usable[count++] = &avx512_kernels;
#endif
    for (int i = 0; name && i < count; i++)
        if (strcmp(name, usable[i]->name) == 0) return usable[i];
    return usable[count - 1];
}

static PyObject *use_build(PyObject *module, PyObject *arguments) {
    const char *name;
    if (!PyArg_ParseTuple(arguments, "z", &name)) return NULL;
    kernels = choose_kernels(name);
    Py_RETURN_NONE;
}

static PyObject *build_name(PyObject *module, PyObject *unused) { return PyUnicode_FromString(kernels->name); }

static PyMethodDef methods[] = {
    {"transfer", transfer, METH_VARARGS, "transfer(place, new_keys, new_values, history_keys, history_values)"},
    {"scatter", scatter, METH_VARARGS, "scatter(place, slots, keys, values)"},
    {"attend", attend, METH_VARARGS, "attend(place, query, mask, scale, softcap, sinks, qk_scale, v_scale, output)"},
    {"use_build", use_build, METH_VARARGS, "Run the build of that name, or with None the fastest. For tests."},
    {"build_name", build_name, METH_NOARGS, "The instruction set in use."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    kernels = choose_kernels(NULL);
    return PyModule_Create(&definition);
}
