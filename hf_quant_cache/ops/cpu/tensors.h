/* Tensors arrive as DLPack capsules, which need no link to libtorch and carry the true shapes, strides and dtypes.
 * Each function here returns 0 with a Python exception set if its tensor is not as expected. */
#ifndef HQC_TENSORS_H
#define HQC_TENSORS_H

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

/* A tensor that is contiguous from axis `from` on. */
static const Tensor *open_dense(PyObject *capsule, const char *name, int code, int bits, int ndim, const int64_t *shape,
                                int from) {
    const Tensor *tensor = open_tensor(capsule, name);
    if (!tensor) return NULL;
    REQUIRE(has_type(tensor, code, bits), "%s has the wrong dtype", name);
    if (!check_shape(tensor, name, ndim, shape)) return NULL;
    int64_t stride = 1;
    bool contiguous = true;
    for (int axis = ndim - 1; axis >= 0; stride *= tensor->shape[axis--])
        contiguous &= axis < from || tensor->shape[axis] == 1 || tensor->strides[axis] == stride;
    REQUIRE(stride == 0 || (contiguous && tensor->data), "%s must be contiguous", name);
    return tensor;
}

static bool describe(Array *array, const Tensor *tensor, const char *name) {
    memcpy(array->shape, tensor->shape, sizeof array->shape);
    const bool is_empty = !array->shape[0] || !array->shape[1] || !array->shape[2] || !array->shape[3];
    REQUIRE(is_empty || (tensor->data && (array->shape[3] == 1 || tensor->strides[3] == 1)),
            "the last axis of %s must be contiguous", name);
    array->data = is_empty ? NULL : data_of(tensor);
    for (int axis = 0; axis < 3; axis++)
        array->byte_stride[axis] = array->shape[axis] == 1 ? 0 : tensor->strides[axis] * (tensor->bits / 8);
    return true;
}

static inline bool open_array(Array *array, PyObject *capsule, const char *name, const int64_t shape[4],
                              bool may_be_bool) {
    const Tensor *tensor = open_tensor(capsule, name);
    if (!tensor || !check_shape(tensor, name, 4, shape)) return false;
    if (has_type(tensor, TYPE_FLOAT, 32)) array->element = ELEMENT_F32;
    else if (has_type(tensor, TYPE_FLOAT, 16)) array->element = ELEMENT_F16;
    else if (has_type(tensor, TYPE_BFLOAT, 16)) array->element = ELEMENT_BF16;
    else if (has_type(tensor, TYPE_BOOL, 8) && may_be_bool) array->element = ELEMENT_BOOL;
    else REQUIRE(false, "%s has the wrong dtype: it must be float32, bfloat16 or float16", name);
    return describe(array, tensor, name);
}

#endif
