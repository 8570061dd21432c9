/* The Python module around the kernel. kernel.h is the map of the rest, and _kernel.pyi gives the calls.
 * Every array's size is checked here, so the loops can trust them. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

enum { MAX_ARRAYS = 24 };

/* One call from Python: the arrays that it borrowed, and what they hold. */
typedef struct {
    Py_buffer arrays[MAX_ARRAYS];
    int array_count;
    const InstructionSet *set;
    Model model;
    Steps steps;
    Rows rows;
    Work work;
    void *memory;
    PyThreadState *thread;
    unsigned float_mode;
} Call;

static const InstructionSet *usable[4]; /* on this processor, fastest first */
static size_t usable_count;

static void find_instruction_sets(void) {
    usable_count = 0;
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    bool has_avx2 = HAS("avx2") && HAS("fma") && HAS("bmi"); /* every such processor has F16C too */
    bool has_avx512 = has_avx2 && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
    if (has_avx512 && HAS("avx512vnni")) usable[usable_count++] = &avx512vnni;
    if (has_avx512) usable[usable_count++] = &avx512;
    if (has_avx2) usable[usable_count++] = &avx2;
#endif
    usable[usable_count++] = &baseline;
}

/* Reading the arguments. After one of these fails the rest do nothing, so a caller checks only once. */

static void require(bool condition, const char *what) {
    if (!condition && !PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "%s does not fit the model", what);
}

static Py_buffer *borrow(Call *call, PyObject *array, int flags) {
    Py_buffer *view = call->arrays + call->array_count;
    if (PyErr_Occurred() || PyObject_GetBuffer(array, view, flags | PyBUF_C_CONTIGUOUS) < 0) return NULL;
    call->array_count++;
    return view;
}

static void *sized(Call *call, PyObject *array, int flags, const char *name, size_t bytes) {
    Py_buffer *view = borrow(call, array, flags);
    require(view && (size_t)view->len == bytes, name);
    return view ? view->buf : NULL;
}

static void *output(Call *call, PyObject *array, const char *name, size_t bytes) {
    return sized(call, array, PyBUF_WRITABLE, name, bytes);
}

static const void *array_field(Call *call, PyObject *owner, const char *name, size_t bytes) {
    PyObject *array = PyErr_Occurred() ? NULL : PyObject_GetAttrString(owner, name);
    const void *start = sized(call, array, 0, name, bytes);
    Py_XDECREF(array);
    return start;
}

static double number_field(PyObject *owner, const char *name) {
    PyObject *number = PyErr_Occurred() ? NULL : PyObject_GetAttrString(owner, name);
    double value = number ? PyFloat_AsDouble(number) : 0;
    Py_XDECREF(number);
    return PyErr_Occurred() ? 0 : value;
}

static void read_instruction_set(Call *call, PyObject *owner) {
    size_t choice = number_field(owner, "instruction_set");
    require(choice < usable_count, "instruction_set");
    call->set = usable[choice < usable_count ? choice : 0];
}

/* An odd number of cache lines spreads the rows over the cache. */
static size_t stride_for(size_t dims) { return padded(dims) | PANEL; }

static void read_steps(Call *call, PyObject *layout) {
    Steps *steps = &call->steps;
    size_t input_dims = steps->input_dims = number_field(layout, "input_dims");
    size_t dims = steps->dims = number_field(layout, "dims");
    steps->root = number_field(layout, "root");
    steps->stride = stride_for(input_dims);
    if (number_field(layout, "centres"))
        steps->origin = array_field(call, layout, "origin", sizeof(double) * input_dims);
    if (number_field(layout, "projects"))
        steps->axes = array_field(call, layout, "axes", sizeof(float) * padded(dims) * input_dims);
    require(input_dims && (steps->axes || dims == input_dims), "the preprocessing");
    call->work.steps = steps;
}

static void read_model(Call *call, PyObject *layout) {
    Model *model = &call->model;
    read_instruction_set(call, layout);
    size_t components = model->components = number_field(layout, "components");
    size_t dims = model->dims = number_field(layout, "dims");
    size_t width = model->padded_components = padded(components);
    size_t padded_dims = model->padded_dims = padded(dims);
    require(components && dims, "its shape");
    model->dense = number_field(layout, "dense");
    model->temperature = number_field(layout, "temperature");
    model->rounding = number_field(layout, "rounding");
#define READ(name, count) model->name = array_field(call, layout, #name, sizeof *model->name * (count))
    READ(origin, padded_dims);
    READ(peaks, width);
    READ(root_weights, components);
    READ(blurs, components);
    READ(row_blurs, components);
    READ(first_mean, padded_dims);
    READ(standard, components * 2 * padded_dims);
    if (model->dense) {
        READ(panels, width * 2 * dims);
        return;
    }
    READ(gaussians, components * 2 * padded_dims);
    model->screened_dims = (dims + STEP - 1) / STEP * STEP;
    READ(coefficients, width * model->screened_dims);
    READ(bases, width);
    READ(lengths, width);
    READ(centre, padded_dims);
    READ(scale, padded_dims);
    model->balance = number_field(layout, "balance");
}

static void read_rows(Call *call, PyObject *values, PyObject *weights) {
    Py_buffer *view = borrow(call, values, PyBUF_FORMAT);
    size_t dims = call->work.steps ? call->steps.input_dims : call->model.dims;
    require(view && view->ndim == 2 && (size_t)view->shape[1] == dims, "the shape of the rows");
    require(view && strlen(view->format) == 1 && strchr("fdeB", view->format[0]), "the type of the rows");
    if (PyErr_Occurred()) return;
    call->rows = (Rows){.count = view->shape[0], .type = view->format[0], .values = view->buf};
    call->rows.row_bytes = view->itemsize * dims;
    if (weights != Py_None)
        call->rows.weights = sized(call, weights, 0, "weights", sizeof(double) * call->rows.count);
}

/* Gives the working arrays their places from `memory` on, each on a cache line. Returns where they end. */
static uintptr_t place_arrays(Call *call, uintptr_t memory) {
    call->steps.strip = (float *)memory;
    memory += sizeof(float) * STRIP * call->steps.stride;
    Work *work = &call->work;
    const Model *model = work->model;
    size_t width = model->padded_components;
    size_t list = TILE * width + PANEL; /* the lists are written a little past their ends */
#define PLACE(name, count) (work->name = (void *)memory, memory += sizeof *work->name * padded(count))
    PLACE(mass, width);
    PLACE(sums, width * 2 * work->stride);
    PLACE(unsure, width);
    PLACE(dropped, width);
    PLACE(pairs, width);
    PLACE(row_sum, model->padded_dims);
    PLACE(cuts, width);
    PLACE(prepared, work->steps ? TILE * model->dims : 0);
    PLACE(tile, TILE * work->stride);
    PLACE(scores, list);
    if (model->dense) {
        PLACE(posteriors, TILE * width);
        PLACE(columns, TILE * 2 * PANEL);
    } else {
        PLACE(terms, 8 * work->stride);
        PLACE(kept, TILE / 32 * width);
        PLACE(ends, width);
        PLACE(pair_rows, list);
        PLACE(pair_unsure, list);
    }
    return memory;
}

/* If the arguments were sound and there is memory, releases the GIL and returns true. */
static bool begin(Call *call) {
    if (PyErr_Occurred()) return false;
    Work *work = &call->work;
    work->model = &call->model;
    work->stride = stride_for(call->model.dims);
    call->memory = malloc(place_arrays(call, 0) + 64);
    if (!call->memory) {
        PyErr_NoMemory();
        return false;
    }
    place_arrays(call, ((uintptr_t)call->memory + 63) / 64 * 64);
    for (size_t k = call->model.components; k < call->model.padded_components; k++) work->cuts[k] = INFINITY;
    call->thread = PyEval_SaveThread();
#ifdef __x86_64__
    call->float_mode = _mm_getcsr();
#endif
    flush_subnormals(true);
    return true;
}

/* Undoes `begin`, and gives the arrays back. Returns whether the call succeeded. */
static bool end(Call *call) {
    if (call->memory) {
#ifdef __x86_64__
        _mm_setcsr(call->float_mode);
#endif
        free(call->memory);
        PyEval_RestoreThread(call->thread);
    }
    for (int i = 0; i < call->array_count; i++) PyBuffer_Release(call->arrays + i);
    return !PyErr_Occurred();
}

static bool all_finite(const float *values, size_t count) {
    int finite = true;
    for (size_t i = 0; i < count; i++) finite &= fabsf(values[i]) <= FLT_MAX;
    return finite;
}

static PyObject *prepare(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
    static char *names[] = {"steps", "values", "out", NULL};
    PyObject *steps, *values, *out_array;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO$O", names, &steps, &values, &out_array)) return NULL;
    Call call = {0};
    read_instruction_set(&call, steps);
    read_steps(&call, steps);
    read_rows(&call, values, Py_None);
    size_t count = call.rows.count * call.steps.dims;
    float *out = output(&call, out_array, "out", sizeof(float) * count);
    bool finite = false;
    if (begin(&call)) {
        flush_subnormals(false);
        call.set->prepare(&call.steps, call.rows, out);
        finite = all_finite(out, count);
    }
    return end(&call) ? PyBool_FromLong(finite) : NULL;
}

static PyObject *accumulate(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
    static char *names[] = {"layout", "values", "weights", "tolerance", "mass", "sums", NULL};
    PyObject *layout, *values, *weights, *mass_array, *sums_array;
    float tolerance;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOO$fOO", names, &layout, &values, &weights, &tolerance,
                                     &mass_array, &sums_array))
        return NULL;
    Call call = {0};
    read_model(&call, layout);
    read_rows(&call, values, weights);
    size_t components = call.model.components, dims = call.model.dims;
    double *mass = output(&call, mass_array, "mass", sizeof(double) * components);
    double *sums = output(&call, sums_array, "sums", sizeof(double) * components * 2 * dims);
    if (begin(&call)) {
        call.set->accumulate(&call.work, call.rows, tolerance);
        memcpy(mass, call.work.mass, sizeof(double) * components);
        for (size_t line = 0; line < 2 * components; line++)
            for (size_t d = 0; d < dims; d++)
                sums[line * dims + d] = call.work.sums[line * call.work.stride + d];
    }
    return end(&call) ? PyFloat_FromDouble(call.work.log2_likelihood) : NULL;
}

static Finish read_finish(Call *call, PyObject *options) {
    size_t dims = call->model.dims;
    Finish finish = {0};
    finish.parts[WEIGHTS] = number_field(options, "has_weights");
    finish.parts[MEANS] = number_field(options, "has_means");
    finish.parts[VARIANCES] = number_field(options, "has_variances");
    finish.varying = array_field(call, options, "varying", sizeof(float) * dims);
    finish.mean_share = finish.parts[MEANS] ? number_field(options, "mean_share") : 0;
    if (finish.mean_share) {
        finish.mean_centre = array_field(call, options, "mean_centre", sizeof(double) * dims);
        finish.mean_scales = array_field(call, options, "mean_scales", sizeof(double) * dims);
    }
    return finish;
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
    static char *names[] = {"layout",    "values",  "weights",  "offsets",   "options", "steps",
                            "tolerance", "rounded", "improved", "vectors", "errors",  NULL};
    PyObject *layout, *values, *weights, *offsets_array, *options, *steps, *vectors_array, *errors_array;
    float tolerance;
    int rounded, improved;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OOOOO$OfppOO", names, &layout, &values, &weights,
                                     &offsets_array, &options, &steps, &tolerance, &rounded, &improved,
                                     &vectors_array, &errors_array))
        return NULL;
    Call call = {0};
    read_model(&call, layout);
    size_t components = call.model.components, dims = call.model.dims;
    if (steps != Py_None) read_steps(&call, steps);
    require(steps == Py_None || call.steps.dims == dims, "the preprocessing");
    read_rows(&call, values, weights);

    Py_buffer *view = borrow(&call, offsets_array, 0);
    require(view && view->itemsize == sizeof(int64_t) && view->len, "offsets");
    const int64_t *offsets = view ? view->buf : NULL;
    size_t spans = PyErr_Occurred() ? 0 : view->len / sizeof(int64_t) - 1;
    for (size_t i = 0; i < spans; i++) {
        require(0 <= offsets[i] && offsets[i] <= offsets[i + 1], "offsets");
        require((size_t)offsets[i + 1] <= call.rows.count, "offsets");
    }

    Finish finish = read_finish(&call, options);
    finish.rounded = rounded;
    finish.improved = improved;
    call.work.wants_row_sum = finish.mean_share;
    for (size_t d = 0; finish.varying && d < dims; d++)
        if (!finish.varying[d]) call.work.varying = finish.varying;
    const bool *parts = finish.parts;
    size_t length = components * (parts[WEIGHTS] + dims * (parts[MEANS] + parts[VARIANCES]));
    size_t error_count = improved ? 1 : length;
    float *vectors = output(&call, vectors_array, "vectors", sizeof(float) * spans * length);
    float *errors = output(&call, errors_array, "errors", sizeof(float) * spans * error_count);
    if (begin(&call))
        for (size_t i = 0; i < spans; i++) {
            call.set->accumulate(&call.work, rows_between(call.rows, offsets[i], offsets[i + 1]), tolerance);
            call.set->finish(&call.work, &finish, vectors + i * length, errors + i * error_count);
        }
    return end(&call) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *assign(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
    static char *names[] = {"layout", "values", "components", "posteriors", "likelihoods", NULL};
    PyObject *layout, *values, *components, *posteriors, *likelihoods;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO$OOO", names, &layout, &values, &components,
                                     &posteriors, &likelihoods))
        return NULL;
    Call call = {0};
    read_model(&call, layout);
    read_rows(&call, values, Py_None);
    Assignment assignment;
    assignment.components = output(&call, components, "components", sizeof(int64_t) * call.rows.count);
    assignment.posteriors = output(&call, posteriors, "posteriors", sizeof(double) * call.rows.count);
    assignment.likelihoods = output(&call, likelihoods, "likelihoods", sizeof(double) * call.rows.count);
    if (begin(&call)) call.set->assign(&call.work, call.rows, assignment);
    return end(&call) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    PyObject *names = PyList_New(usable_count);
    for (size_t i = 0; names && i < usable_count; i++) {
        PyObject *name = PyUnicode_FromString(usable[i]->name);
        if (name)
            PyList_SET_ITEM(names, i, name);
        else
            Py_CLEAR(names);
    }
    return names;
}

#define WITH_KEYWORDS(function) \
    {#function, (PyCFunction)(void (*)(void))function, METH_VARARGS | METH_KEYWORDS, NULL}
static PyMethodDef methods[] = {
    WITH_KEYWORDS(prepare),
    WITH_KEYWORDS(accumulate),
    WITH_KEYWORDS(encode),
    WITH_KEYWORDS(assign),
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    find_instruction_sets();
    return PyModule_Create(&definition);
}
