/* The Python module. Every argument is checked here, before a kernel touches memory. */
#include "tensors.h" /* First, as Python asks. */

#include "parallel.h"

static const Kernels *kernels;
static PyObject *data_ptr_name;
static const char *const SIDE_NAMES[] = {"keys", "values"};

static bool lies_within(int64_t at, int64_t size, int64_t limit) { return at >= 0 && at + size <= limit; }

static bool check_side(const Layout *layout, const Side *side) {
    const int bits = side->bits, width = side->padded_width;
    const bool is_fp8 = bits == 8 && (side->exponent_bits == 4 || side->exponent_bits == 5);
    REQUIRE(side->exponent_bits ? is_fp8 && side->exponent_bias > 0 && side->exponent_bias < 16
                                : bits == 8 || (bits >= 1 && bits <= 5),
            "there is no kernel for codes of %d bits with %d in the exponent", bits, side->exponent_bits);
    REQUIRE(side->width > 0 && side->width <= width && width <= MAX_WIDTH && width % (bits == 8 ? 16 : 32) == 0,
            "a head must be 1 to %d wide, and padded", MAX_WIDTH);
    REQUIRE(side->rotation > 0 && MAX_ROTATION % side->rotation == 0 && side->width % side->rotation == 0,
            "a rotation must divide both %d and the width", MAX_ROTATION);
    const int64_t tokens = layout->page_tokens, bytes = layout->page_bytes;
    /* Keys are loaded up to 64 bytes at a time, which can reach into the values that follow them. */
    bool fits = lies_within(side->codes_at, tokens * width * bits / 8 + (side->is_value ? 0 : 64), bytes);
    if (side->is_dynamic) fits &= lies_within(side->words_at, 4 * tokens, bytes);
    if (layout->centre_size)
        fits &= side->is_dynamic && lies_within(side->centre_at, width * layout->centre_size, bytes) &&
                lies_within(side->centre_scale_at, 4, bytes) &&
                lies_within(side->exact_at, width, layout->exact_width) &&
                lies_within(side->exact_scale_at, 2, layout->exact_width);
    REQUIRE(fits && side->constants_at >= 0, "the %s do not fit their page", SIDE_NAMES[side->is_value]);
    return true;
}

static void free_capsule(PyObject *capsule) { PyMem_Free(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))); }

static PyObject *capsule_with_copy(const void *data, size_t size, const char *name) {
    void *copy = PyMem_Malloc(size);
    return copy ? PyCapsule_New(memcpy(copy, data, size), name, free_capsule) : PyErr_NoMemory();
}

static PyObject *make_layout(PyObject *module, PyObject *arguments) {
    Layout layout;
    PyObject *sides[2];
    if (!PyArg_ParseTuple(arguments, "O!O!iiiii", &PyTuple_Type, &sides[KEYS], &PyTuple_Type, &sides[VALUES],
                          &layout.heads, &layout.page_tokens, &layout.page_bytes, &layout.exact_width,
                          &layout.centre_size))
        return NULL;
    REQUIRE(layout.heads > 0 && layout.page_tokens > 0 && layout.page_tokens % TILE == 0,
            "a page must have at least one head, and whole tiles");
    REQUIRE(layout.centre_size >= 0 && layout.centre_size <= 2 &&
                (!layout.centre_size || layout.page_tokens <= MAX_CENTRED_PAGE),
            "a centre has 8 or 16 bits, and at most %d tokens", MAX_CENTRED_PAGE);
    for (int is_value = 0; is_value < 2; is_value++) {
        Side *side = &layout.sides[is_value];
        side->is_value = is_value;
        if (!PyArg_ParseTuple(sides[is_value], "(iiifff)(iiipp)(iiiiiii)", &side->bits, &side->exponent_bits,
                              &side->exponent_bias, &side->lowest, &side->highest, &side->span, &side->width,
                              &side->padded_width, &side->rotation, &side->is_dynamic, &side->is_balanced,
                              &side->codes_at, &side->words_at, &side->centre_at, &side->centre_scale_at,
                              &side->exact_at, &side->exact_scale_at, &side->constants_at) ||
            !check_side(&layout, side))
            return NULL;
    }
    return capsule_with_copy(&layout, sizeof layout, "layout");
}

static bool open_store(Context *context, PyObject *layout_capsule, PyObject *pages_capsule, PyObject *constants) {
    const Layout *layout = PyCapsule_GetPointer(layout_capsule, "layout");
    if (!layout) return false;
    *context = (Context){*layout};
    const Tensor *pages =
        open_dense(pages_capsule, "pages", TYPE_UINT, 8, 3, (int64_t[]){ANY, layout->heads, layout->page_bytes}, 1);
    if (!pages) return false;
    context->pages = data_of(pages), context->page_count = pages->shape[0], context->page_stride = pages->strides[0];
    int64_t needed = 0;
    for (const Side *side = layout->sides; side < layout->sides + 2; side++) {
        const int64_t count = side->is_balanced ? side->width : side->is_dynamic ? 0 : 2;
        if (count && side->constants_at + count > needed) needed = side->constants_at + count;
    }
    if (!needed) return true;
    const Tensor *tensor = open_dense(constants, "constants", TYPE_FLOAT, 32, 2, (int64_t[]){layout->heads, needed}, 0);
    if (tensor) context->constants = data_of(tensor), context->constants_stride = needed;
    return tensor;
}

static bool open_exact_rows(Array *rows, PyObject *capsule, const char *name, const Context *context, int count) {
    const int64_t shape[] = {ANY, context->layout.heads, count, context->layout.exact_width};
    const Tensor *tensor = open_dense(capsule, name, TYPE_INT, 16, 4, shape, 1);
    if (!tensor || !describe(rows, tensor, name)) return false;
    REQUIRE(rows->data || !context->batch, "%s must not be empty", name);
    return true;
}

static bool open_exact(Context *context, PyObject *exact) {
    REQUIRE(context->layout.centre_size ? PyTuple_Check(exact) : exact == Py_None,
            "pages with centres need exact tokens, and other pages take none");
    if (exact == Py_None) return true;
    PyObject *firsts, *recents, *marks;
    if (!PyArg_ParseTuple(exact, "OOO", &firsts, &recents, &marks) ||
        !open_exact_rows(&context->firsts, firsts, "firsts", context, FIRST_TOKENS) ||
        !open_exact_rows(&context->recents, recents, "recents", context, RECENT_TOKENS))
        return false;
    const Tensor *tensor = open_dense(marks, "marks", TYPE_INT, 32, 2, (int64_t[]){context->batch, 4}, 0);
    if (tensor) context->marks = data_of(tensor);
    return tensor;
}

static bool open_length(Context *context, PyObject *length) {
    if (!PyLong_Check(length)) {
        const Tensor *tensor = open_tensor(length, "length");
        if (!tensor || !open_dense(length, "length", TYPE_INT, 64, tensor->ndim > 0, &context->batch, 0)) return false;
        context->lengths = data_of(tensor), context->lengths_step = tensor->ndim;
        return true;
    }
    context->length = PyLong_AsLongLong(length);
    return !PyErr_Occurred();
}

static int open_context(PyObject *arguments, void *target) {
    Context *context = target;
    PyObject *layout, *pages, *constants, *table_capsule, *length, *exact, *shifts_capsule;
    long long window, origin, columns;
    int threads;
    REQUIRE(PyTuple_Check(arguments), "the context must be a tuple");
    if (!PyArg_ParseTuple(arguments, "OOOiOOLLLOO", &layout, &pages, &constants, &threads, &table_capsule, &length,
                          &window, &origin, &columns, &exact, &shifts_capsule) ||
        !open_store(context, layout, pages, constants))
        return 0;
    REQUIRE((window | origin | columns) >> 40 == 0, "a window, an origin and columns must be 0 to 2**40");
    REQUIRE(threads > 0, "there must be at least one thread");
    context->window = window, context->origin = origin, context->columns = columns, context->threads = threads;
    const Tensor *table = open_dense(table_capsule, "table", TYPE_INT, 32, 2, (int64_t[]){ANY, ANY}, 0);
    if (!table) return 0;
    REQUIRE(table->shape[1] > 0, "table must have at least one entry");
    context->table = data_of(table), context->batch = table->shape[0], context->entries = table->shape[1];
    if (shifts_capsule != Py_None) {
        const Tensor *shifts = open_dense(shifts_capsule, "shifts", TYPE_INT, 32, 1, &context->batch, 0);
        if (!shifts) return 0;
        context->shifts = data_of(shifts);
    }
    return open_exact(context, exact) && open_length(context, length);
}

static bool open_states(Array pair[2], int is_value, PyObject *capsule, const Context *context, int64_t tokens) {
    const int64_t shape[] = {context->batch, context->layout.heads, tokens, context->layout.sides[is_value].width};
    return open_array(&pair[is_value], capsule, SIDE_NAMES[is_value], shape, false);
}

static bool open_pair(Array pair[2], PyObject *keys, PyObject *values, const Context *context, int64_t tokens) {
    return open_states(pair, KEYS, keys, context, tokens) &&
           open_states(pair, VALUES, values, context, pair[KEYS].shape[2]);
}

static bool write_any(const Context *context, const Array states[2]) {
    return !states[KEYS].data || kernels_for(kernels, &context->layout)->write(context, states);
}

static PyObject *write_states(PyObject *module, PyObject *arguments) {
    Context context;
    PyObject *keys, *values;
    Array states[2];
    if (!PyArg_ParseTuple(arguments, "O&OO", open_context, &context, &keys, &values) ||
        !open_pair(states, keys, values, &context, ANY))
        return NULL;
    bool succeeded;
    Py_BEGIN_ALLOW_THREADS
    succeeded = write_any(&context, states);
    Py_END_ALLOW_THREADS
    if (!succeeded) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *read_states(PyObject *module, PyObject *arguments) {
    Context context;
    PyObject *capsules[2];
    Array states[2] = {{0}};
    if (!PyArg_ParseTuple(arguments, "O&OO", open_context, &context, &capsules[KEYS], &capsules[VALUES])) return NULL;
    for (int is_value = 0; is_value < 2; is_value++)
        if (capsules[is_value] != Py_None &&
            !open_states(states, is_value, capsules[is_value], &context, context.columns))
            return NULL;
    Py_BEGIN_ALLOW_THREADS
    kernels_for(kernels, &context.layout)->read(&context, states);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *scatter_states(PyObject *module, PyObject *arguments) {
    Context context;
    PyObject *layout, *pages, *constants, *slots_capsule, *capsules[2];
    Array states[2];
    int threads;
    if (!PyArg_ParseTuple(arguments, "(OOOi)OOO", &layout, &pages, &constants, &threads, &slots_capsule,
                          &capsules[KEYS], &capsules[VALUES]) ||
        !open_store(&context, layout, pages, constants))
        return NULL;
    REQUIRE(threads > 0, "there must be at least one thread");
    REQUIRE(!context.layout.centre_size, "pages with centres are written through a block table");
    context.threads = threads;
    const Tensor *slots = open_dense(slots_capsule, "slots", TYPE_INT, 64, 1, (int64_t[]){ANY}, 0);
    if (!slots) return NULL;
    for (int is_value = 0; is_value < 2; is_value++) {
        const int64_t shape[] = {1, slots->shape[0], context.layout.heads, context.layout.sides[is_value].width};
        if (!open_array(&states[is_value], capsules[is_value], SIDE_NAMES[is_value], shape, false)) return NULL;
    }
    Py_BEGIN_ALLOW_THREADS
    kernels_for(kernels, &context.layout)->scatter(&context, data_of(slots), states);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

/* `capsule` is None, or contiguous float32. */
static bool open_floats(const float **numbers, PyObject *capsule, const char *name, int ndim, const int64_t *shape) {
    if (capsule == Py_None) return true;
    const Tensor *tensor = open_dense(capsule, name, TYPE_FLOAT, 32, ndim, shape, 0);
    if (tensor) *numbers = data_of(tensor);
    return tensor;
}

static bool open_chosen(Attention *attention, PyObject *capsule, const Context *context) {
    const int64_t shape[] = {context->batch, ANY, attention->query.shape[2], ANY};
    const Tensor *tensor = open_dense(capsule, "chosen", TYPE_INT, 32, 4, shape, 0);
    if (!tensor) return false;
    REQUIRE(tensor->shape[1] == 1 || tensor->shape[1] == context->layout.heads,
            "axis 1 of chosen must be 1 or match the stored heads");
    attention->has_chosen = true;
    return describe(&attention->chosen, tensor, "chosen");
}

/* A call of attention that has been checked. The caller keeps the table, the length and the shifts alive. */
typedef struct {
    Context context;
    Attention attention;
    Array new_states[2];
} Plan;

static PyObject *make_plan(PyObject *module, PyObject *arguments) {
    Plan plan = {0};
    Context *context = &plan.context;
    Attention *attention = &plan.attention;
    const Side *sides = context->layout.sides;
    PyObject *query, *output, *lse, *keys, *values, *mask, *sinks, *qk_scale, *v_scale, *chosen;
    long long causal_window;
    int are_own, is_latent;
    if (!PyArg_ParseTuple(arguments, "O&OOOOOOOOOOffLpp", open_context, context, &query, &output, &lse, &keys, &values,
                          &mask, &sinks, &qk_scale, &v_scale, &chosen, &attention->scale, &attention->softcap,
                          &causal_window, &are_own, &is_latent))
        return NULL;
    const int64_t query_shape[] = {context->batch, ANY, ANY, sides[KEYS].width + is_latent * sides[VALUES].width};
    if (!open_array(&attention->query, query, "query", query_shape, false)) return NULL;
    const int64_t heads = attention->query.shape[1], steps = attention->query.shape[2];
    REQUIRE(heads % context->layout.heads == 0, "the query's heads must be a multiple of the stored heads");
    REQUIRE(causal_window >> 40 == 0, "a causal window must be 0 to 2**40");
    attention->causal_window = causal_window, attention->is_latent = is_latent;
    REQUIRE(chosen == Py_None || !are_own, "chosen tokens must all be stored");
    if (chosen != Py_None && !open_chosen(attention, chosen, context)) return NULL;
    if (mask != Py_None) {
        if (!open_array(&attention->mask, mask, "mask", (int64_t[]){ANY, ANY, ANY, context->columns}, true))
            return NULL;
        for (int axis = 0; axis < 3; axis++)
            REQUIRE(attention->mask.shape[axis] == 1 || attention->mask.shape[axis] == attention->query.shape[axis],
                    "axis %d of mask must be 1 or match the query", axis);
    }
    const int64_t output_shape[] = {context->batch, steps, heads, sides[is_latent ? KEYS : VALUES].width};
    Array *pair = are_own ? attention->own : plan.new_states;
    if (!open_array(&attention->output, output, "output", output_shape, false) ||
        !open_floats((const float **)&attention->lse, lse, "lse", 3, output_shape) ||
        !open_floats(&attention->sinks, sinks, "sinks", 1, &heads) ||
        !open_floats(&attention->qk_scales, qk_scale, "qk_scale", 1, &heads) ||
        !open_floats(&attention->v_scales, v_scale, "v_scale", 1, &heads) ||
        (keys != Py_None && !open_pair(pair, keys, values, context, are_own ? steps : ANY)))
        return NULL;
    REQUIRE(!(attention->qk_scales && sides[KEYS].is_dynamic) && !(attention->v_scales && sides[VALUES].is_dynamic),
            "qk_scale and v_scale need static scales");
    REQUIRE(!is_latent || !(attention->qk_scales || attention->v_scales), "a latent takes no qk_scale or v_scale");
    return capsule_with_copy(&plan, sizeof plan, "plan");
}

/* Points the plan's `pointer` to another tensor's data, unless it was planned without any. */
static bool swap_address(void *pointer, PyObject *tensor) {
    void *address;
    memcpy(&address, pointer, sizeof address);
    if (!address) return true;
    PyObject *number = PyObject_CallMethodObjArgs(tensor, data_ptr_name, NULL);
    if (!number) return false;
    address = PyLong_AsVoidPtr(number);
    Py_DECREF(number);
    REQUIRE(address, "a tensor has no memory");
    memcpy(pointer, &address, sizeof address);
    return true;
}

/* Runs a plan on torch's tensors, which the caller knows to be like the planned ones in all but their addresses. */
static PyObject *attend(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    enum { FIRST_TENSOR = 2, TENSORS = 15 };
    REQUIRE(count == FIRST_TENSOR + TENSORS, "attend takes a plan, threads and %d tensors", TENSORS);
    const Plan *planned = PyCapsule_GetPointer(arguments[0], "plan");
    if (!planned) return NULL;
    Plan plan = *planned;
    Context *context = &plan.context;
    Attention *attention = &plan.attention;
    context->threads = (int)PyLong_AsLong(arguments[1]);
    REQUIRE(context->threads > 0, "there must be at least one thread");
    Array *pair = attention->own[KEYS].data ? attention->own : plan.new_states;
    void *pointers[TENSORS] = {&context->pages,         &context->constants,   &context->firsts.data,
                               &context->recents.data,  &context->marks,       &attention->query.data,
                               &attention->output.data, &attention->lse,       &pair[KEYS].data,
                               &pair[VALUES].data,      &attention->mask.data, &attention->sinks,
                               &attention->qk_scales,   &attention->v_scales,  &attention->chosen.data};
    for (int i = 0; i < TENSORS; i++)
        if (!swap_address(pointers[i], arguments[FIRST_TENSOR + i])) return NULL;
    bool succeeded;
    Py_BEGIN_ALLOW_THREADS
    succeeded =
        write_any(context, plan.new_states) && kernels_for(kernels, &context->layout)->attend(context, attention);
    Py_END_ALLOW_THREADS
    if (!succeeded) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *use_build(PyObject *module, PyObject *arguments) {
    const char *name;
    if (!PyArg_ParseTuple(arguments, "z", &name)) return NULL;
    kernels = choose_kernels(name);
    Py_RETURN_NONE;
}

static PyObject *build_name(PyObject *module, PyObject *unused) { return PyUnicode_FromString(kernels->name); }

static PyMethodDef methods[] = {
    {"layout", make_layout, METH_VARARGS, "Check a layout, and keep it in a capsule."},
    {"write", write_states, METH_VARARGS, "write(context, keys, values)"},
    {"scatter", scatter_states, METH_VARARGS, "scatter(store, slots, keys, values)"},
    {"read", read_states, METH_VARARGS, "read(context, keys, values)"},
    {"plan", make_plan, METH_VARARGS, "plan(context, *tensors, scale, softcap, causal_window, are_own, is_latent)"},
    {"attend", (PyCFunction)(void (*)(void))attend, METH_FASTCALL, "attend(plan, threads, *memory, *tensors)"},
    {"use_build", use_build, METH_VARARGS, "Run the build of that name, or with None the fastest. For tests."},
    {"build_name", build_name, METH_NOARGS, "The instruction set in use."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    kernels = choose_kernels(NULL);
    if (!(data_ptr_name = PyUnicode_InternFromString("data_ptr"))) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "threading", THREADING) < 0) Py_CLEAR(module);
    return module;
}
