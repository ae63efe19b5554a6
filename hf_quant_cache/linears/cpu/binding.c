/* The Python module. Every argument is checked here, before a kernel touches memory. */
#include "../../ops/cpu/tensors.h"
#include "linear.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

enum { TYPE_E4M3 = 10, TYPE_E4M3_FNUZ = 11 };

static const LinearKernels *kernels;

/* `[..., width]`, contiguous. None stands for no rows. */
static bool open_rows(Rows *rows, PyObject *capsule, const char *name, int64_t count, int64_t width) {
    *rows = (Rows){0};
    if (capsule == Py_None) return true;
    const Tensor *tensor = open_tensor(capsule, name);
    if (!tensor || !open_dense(capsule, name, tensor->type_code, tensor->bits, tensor->ndim, tensor->shape, 0))
        return false;
    const bool is_float = has_type(tensor, TYPE_FLOAT, 32), is_half = has_type(tensor, TYPE_FLOAT, 16);
    REQUIRE(is_float || is_half || has_type(tensor, TYPE_BFLOAT, 16), "%s must be float32, bfloat16 or float16", name);
    rows->element = is_float ? ELEMENT_F32 : is_half ? ELEMENT_F16 : ELEMENT_BF16;
    rows->data = data_of(tensor), rows->count = 1, rows->width = tensor->ndim ? tensor->shape[tensor->ndim - 1] : 0;
    for (int axis = 0; axis < tensor->ndim - 1; axis++) rows->count *= tensor->shape[axis];
    rows->byte_stride = rows->width * (tensor->bits / 8);
    REQUIRE(rows->width > 0 && rows->width < 1 << 28, "%s must be 1 to 2^28 wide", name);
    REQUIRE(width == ANY || rows->width == width, "%s must be %lld wide, got %lld", name, (long long)width,
            (long long)rows->width);
    REQUIRE(count == ANY || rows->count == count, "%s must have %lld rows, got %lld", name, (long long)count,
            (long long)rows->count);
    return true;
}

static bool open_weight(Weight *weight, PyObject *codes, PyObject *scales) {
    const Tensor *tensor = open_tensor(codes, "the weight");
    if (!tensor) return false;
    const bool is_fnuz = tensor->type_code == TYPE_E4M3_FNUZ;
    if (!open_dense(codes, "the weight", is_fnuz ? TYPE_E4M3_FNUZ : TYPE_E4M3, 8, 2, (int64_t[]){ANY, ANY}, 0))
        return false;
    *weight = (Weight){data_of(tensor), NULL, tensor->shape[0], tensor->shape[1], 1, is_fnuz ? 128 : 256};
    if (!(tensor = open_dense(scales, "the scales", TYPE_FLOAT, 32, 2, (int64_t[]){weight->channels, ANY}, 0)))
        return false;
    weight->scales = data_of(tensor), weight->groups = tensor->shape[1];
    REQUIRE(weight->channels > 0 && weight->width > 0, "the weight must not be empty");
    REQUIRE(weight->groups == 1 || weight->groups == (weight->width - 1) / GROUP_WIDTH + 1,
            "a channel must have one scale, or one for each %d codes", GROUP_WIDTH);
    return true;
}

static bool check_numbers(int rounding, int threads) {
    REQUIRE(rounding >= PER_TOKEN && rounding <= UNROUNDED, "there is no rounding %d", rounding);
    REQUIRE(threads > 0, "there must be at least one thread");
    return true;
}

#define RETURN_AFTER(call) \
    bool succeeded; \
    Py_BEGIN_ALLOW_THREADS \
    succeeded = call; \
    Py_END_ALLOW_THREADS \
    return succeeded ? Py_NewRef(Py_None) : PyErr_NoMemory()

static PyObject *multiply(PyObject *module, PyObject *arguments) {
    PyObject *given, *codes, *scales, *added, *wanted;
    int rounding, threads;
    Weight weight;
    Rows input, bias, output;
    if (!PyArg_ParseTuple(arguments, "OiOOOOi", &given, &rounding, &codes, &scales, &added, &wanted, &threads) ||
        !check_numbers(rounding, threads) || !open_weight(&weight, codes, scales) ||
        !open_rows(&input, given, "the input", ANY, weight.width) ||
        !open_rows(&bias, added, "the bias", 1, weight.channels) ||
        !open_rows(&output, wanted, "the output", input.count, weight.channels))
        return NULL;
    REQUIRE(wanted != Py_None, "there must be an output");
    const LinearKernels *build = linear_kernels_for(kernels, &input, rounding);
    RETURN_AFTER(build->multiply(&input, rounding, &weight, &bias, &output, threads));
}

static PyObject *multiply_plain(PyObject *module, PyObject *arguments) {
    PyObject *given, *floats, *wanted;
    int threads;
    Rows input, weight, output;
    if (!PyArg_ParseTuple(arguments, "OOOi", &given, &floats, &wanted, &threads) ||
        !check_numbers(UNROUNDED, threads) || !open_rows(&weight, floats, "the weight", ANY, ANY) ||
        !open_rows(&input, given, "the input", ANY, weight.width) ||
        !open_rows(&output, wanted, "the output", input.count, weight.count))
        return NULL;
    REQUIRE(wanted != Py_None && input.count <= MOST_PLAIN_ROWS, "there must be an output of at most %d rows",
            MOST_PLAIN_ROWS);
    RETURN_AFTER(kernels->multiply_plain(&input, &weight, &output, threads));
}

static PyObject *round_rows(PyObject *module, PyObject *arguments) {
    PyObject *given, *wanted;
    int rounding, threads;
    Rows input, output;
    if (!PyArg_ParseTuple(arguments, "OiOi", &given, &rounding, &wanted, &threads) ||
        !check_numbers(rounding, threads) || !open_rows(&input, given, "the input", ANY, ANY) ||
        !open_rows(&output, wanted, "the output", input.count, input.width))
        return NULL;
    REQUIRE(wanted != Py_None, "there must be an output");
    RETURN_AFTER(kernels->round_rows(&input, rounding, &output, threads));
}

static PyObject *widen(PyObject *module, PyObject *arguments) {
    PyObject *codes, *scales, *wanted;
    int threads;
    Weight weight;
    Rows output;
    if (!PyArg_ParseTuple(arguments, "OOOi", &codes, &scales, &wanted, &threads) ||
        !check_numbers(UNROUNDED, threads) || !open_weight(&weight, codes, scales) ||
        !open_rows(&output, wanted, "the output", weight.channels, weight.width))
        return NULL;
    REQUIRE(wanted != Py_None, "there must be an output");
    RETURN_AFTER(kernels->widen(&weight, &output, threads));
}

static PyObject *encode(PyObject *module, PyObject *arguments) {
    PyObject *given, *codes, *scales;
    int threads;
    Weight weight;
    Rows input;
    if (!PyArg_ParseTuple(arguments, "OOOi", &given, &codes, &scales, &threads) || !check_numbers(UNROUNDED, threads) ||
        !open_weight(&weight, codes, scales) || !open_rows(&input, given, "the input", weight.channels, weight.width))
        return NULL;
    REQUIRE(given != Py_None, "there must be an input");
    RETURN_AFTER(kernels->encode(&input, &weight, threads));
}

static PyObject *use_build(PyObject *module, PyObject *arguments) {
    const char *name;
    if (!PyArg_ParseTuple(arguments, "z", &name)) return NULL;
    return PyUnicode_FromString((kernels = choose_linear_kernels(name))->name);
}

static PyObject *build_name(PyObject *module, PyObject *unused) { return PyUnicode_FromString(kernels->name); }

static PyObject *has_amx(PyObject *module, PyObject *unused) {
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;
    return PyBool_FromLong(__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && edx >> 22 & 1);
#else
    Py_RETURN_FALSE;
#endif
}

static PyMethodDef methods[] = {
    {"has_amx", has_amx, METH_NOARGS, "Whether the processor has Intel's tiles for bfloat16."},
    {"multiply", multiply, METH_VARARGS, "multiply(input, rounding, codes, scales, bias, output, threads)"},
    {"multiply_plain", multiply_plain, METH_VARARGS, "multiply_plain(input, weight, output, threads)"},
    {"round_rows", round_rows, METH_VARARGS, "round_rows(input, rounding, output, threads)"},
    {"widen", widen, METH_VARARGS, "widen(codes, scales, output, threads)"},
    {"encode", encode, METH_VARARGS, "encode(input, codes, scales, threads)"},
    {"use_build", use_build, METH_VARARGS, "Run the build of that name, or with None the fastest. For tests."},
    {"build_name", build_name, METH_NOARGS, "The instruction set in use."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    kernels = choose_linear_kernels(NULL);
    return PyModule_Create(&definition);
}
