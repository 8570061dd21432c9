/* Scores, softmax and sparse accumulation for a diagonal Gaussian mixture, in one pass.
 *
 * A row matters to a dozen components out of hundreds. So each tile of rows is first screened in
 * 16-bit integers, which bounds every score from both sides at half the cost of float32. Only the
 * pairs of a row and a component that the bounds cannot rule out are scored exactly and summed.
 *
 * This file is the Python module. The arithmetic is in kernel_loops.h, which is compiled once for
 * each instruction set; native.py lays out the model and names the set to use.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

enum {
    PANEL = 16,  /* components and dimensions are padded to this: the widest vector */
    TILE = 256,  /* rows summed in float32 before the sums move to float64 */
    UNIT = 32000 /* the length of a vector in 16 bits: no entry and no dot product can overflow */
};

/* A posterior is left out when it is surely under 2^cut * sqrt(its component's mean posterior so far),
 * or under 2^LOWEST_CUT. The signed square root magnifies errors most in the components that an item
 * barely touches, and this cut is lowest there. */
static const float LOWEST_CUT = -30;

typedef struct {
    size_t components, dims, padded_components, padded_dims;
    /* The screen: score = base + length * (terms . coefficients), where a row's terms are (u * balance,
     * u^2) for u = (x - centre) * scale, and each component's coefficients have the length UNIT. */
    const int32_t *coefficients; /* (padded_components / PANEL, dims, PANEL) pairs of int16 */
    const float *screen;         /* base, length (padded_components each); centre, scale (padded_dims) */
    float balance, cut;
    /* Exactly: score = peak - sum of precision * (x - anchor)^2. Scores are base-2 logarithms. */
    const float *peaks;     /* (components) */
    const float *gaussians; /* (components, 2, padded_dims): anchor, precision */

    size_t count;
    int type;             /* NumPy's letter for the rows: f, e or B */
    const void *rows;     /* (count, dims) */
    const float *weights; /* (count) with mean 1, or NULL */

    double *mass; /* (padded_components): sum of g */
    double *sums; /* (components, 2, padded_dims): of g (x - anchor) and g (x - anchor)^2 */
    double log2_likelihood;

    size_t stride;      /* of a row in the tile */
    float *tile;        /* (TILE, stride) */
    uint32_t *terms;    /* (8, stride) pairs of int16, for the rows being screened */
    float *cuts;        /* (padded_components) */
    uint32_t *kept;     /* (TILE / 32, padded_components): a bit for each pair that passed the screen */
    uint32_t *ends;     /* (padded_components): where each component's pairs end in the two lists below */
    uint32_t *pair_rows;
    float *pair_scores; /* while screening, (8, padded_components) upper bounds */
} Job;

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

/* ADD_DOTS multiplies pairs of int16, and adds each pair's two products to a sum. */
#ifdef __x86_64__
#include <immintrin.h>
#define LANES 16
#define NAMED(name) name##_avx512vnni
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,bmi,popcnt")))
#define ADD_DOTS(sum, a, b) _mm512_dpwssd_epi32((__m512i)(sum), (__m512i)(a), (__m512i)(b))
#include "kernel_loops.h"
#define LANES 16
#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,bmi,popcnt")))
#define ADD_DOTS(sum, a, b) (sum + (Ints)_mm512_madd_epi16((__m512i)(a), (__m512i)(b)))
#include "kernel_loops.h"
#define LANES 8
#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma,bmi,popcnt")))
#define ADD_DOTS(sum, a, b) (sum + (Ints)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)))
#include "kernel_loops.h"
#define BASELINE "sse2"
#define ADD_DOTS(sum, a, b) (sum + (Ints)_mm_madd_epi16((__m128i)(a), (__m128i)(b)))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define BASELINE "neon"
#define ADD_DOTS(sum, a, b)                                                                       \
    (sum + (Ints)vpaddq_s32(vmull_s16(vget_low_s16((int16x8_t)(a)), vget_low_s16((int16x8_t)(b))), \
                            vmull_high_s16((int16x8_t)(a), (int16x8_t)(b))))
#else
#error "the kernel is for x86-64 and AArch64; elsewhere the numpy backend does the work"
#endif
#define LANES 4
#define NAMED(name) name##_baseline
#define TARGET
#include "kernel_loops.h"

typedef struct {
    const char *name;
    void (*accumulate)(Job *);
    int (*fisher)(const Job *, const double *, float *);
    void (*improve)(const float *, size_t, float *);
} InstructionSet;

static InstructionSet usable[4]; /* on this processor, fastest first */
static int usable_count;

static void find_instruction_sets(void) {
#define OFFER(title, set) \
    usable[usable_count++] = (InstructionSet){title, accumulate_##set, fisher_##set, improve_##set}
#define HAS __builtin_cpu_supports
    usable_count = 0;
#ifdef __x86_64__
    int avx2 = HAS("avx2") && HAS("fma") && HAS("bmi");
    int avx512 = avx2 && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
    if (avx512 && HAS("avx512vnni")) OFFER("avx512vnni", avx512vnni);
    if (avx512) OFFER("avx512", avx512);
    if (avx2) OFFER("avx2", avx2);
#endif
    OFFER(BASELINE, baseline);
}

static size_t padded(size_t size) { return (size + PANEL - 1) / PANEL * PANEL; }

/* Fills job->mass and job->sums. Returns 0 when there is no memory. */
static int run(const InstructionSet *set, Job *job) {
    size_t width = job->padded_components;
    job->stride = job->padded_dims | PANEL; /* an odd number of cache lines spreads rows over the cache */
    size_t list = TILE * width + PANEL; /* the lists are written a little past their ends */
    size_t words = (TILE + 8) * job->stride + (2 + TILE / 32) * width + 2 * list;
    void *scratch;
    if (posix_memalign(&scratch, 64, 4 * words)) return 0;
    job->tile = scratch;
    job->cuts = job->tile + TILE * job->stride;
    job->pair_scores = job->cuts + width;
    job->pair_rows = (uint32_t *)(job->pair_scores + list);
    job->ends = job->pair_rows + list;
    job->kept = job->ends + width;
    job->terms = job->kept + TILE / 32 * width;
    memset(job->mass, 0, sizeof(double) * width);
    memset(job->sums, 0, sizeof(double) * job->components * 2 * job->padded_dims);
#ifdef __x86_64__
    unsigned saved = _mm_getcsr();
    _mm_setcsr(saved | 0x8040); /* treat subnormals as zero: each can cost a hundred cycles */
#endif
    set->accumulate(job);
#ifdef __x86_64__
    _mm_setcsr(saved);
#endif
    free(scratch);
    return 1;
}

static PyObject *accumulate(PyObject *module, PyObject *args) {
    enum { COEFFICIENTS, SCREEN, PEAKS, GAUSSIANS, FACTORS, ROWS, WEIGHTS, MASS, SUMS, SCORE, BUFFERS };
    Py_buffer b[BUFFERS];
    Py_ssize_t components, dims;
    int choice, type;
    float balance, cut;
    (void)module;
    if (!PyArg_ParseTuple(args, "innffy*y*y*y*y*Cy*y*w*w*w*", &choice, &components, &dims, &balance, &cut,
                          b + COEFFICIENTS, b + SCREEN, b + PEAKS, b + GAUSSIANS, b + FACTORS, &type,
                          b + ROWS, b + WEIGHTS, b + MASS, b + SUMS, b + SCORE))
        return NULL;

    size_t k = components, d = dims, row_bytes = d * (type == 'f' ? 4 : type == 'e' ? 2 : type == 'B');
    Job job = {
        .components = k, .dims = d, .padded_components = padded(k), .padded_dims = padded(d),
        .coefficients = b[COEFFICIENTS].buf, .screen = b[SCREEN].buf, .balance = balance, .cut = cut,
        .peaks = b[PEAKS].buf, .gaussians = b[GAUSSIANS].buf,
        .count = row_bytes ? b[ROWS].len / row_bytes : 0, .type = type, .rows = b[ROWS].buf,
        .weights = b[WEIGHTS].len ? b[WEIGHTS].buf : NULL, .mass = b[MASS].buf, .sums = b[SUMS].buf,
    };
    size_t bytes[BUFFERS] = {
        [COEFFICIENTS] = 4 * padded(k) * d, [SCREEN] = 8 * (padded(k) + padded(d)),
        [PEAKS] = 4 * k, [GAUSSIANS] = 8 * k * padded(d), [FACTORS] = 8 * k * (2 * d + 1),
        [ROWS] = job.count * row_bytes, [WEIGHTS] = job.weights ? 4 * job.count : 0,
        [MASS] = 8 * padded(k), [SUMS] = 16 * k * padded(d), [SCORE] = b[SCORE].len ? 4 * k * (2 * d + 1) : 0,
    };
    int valid = choice >= 0 && choice < usable_count && components > 0 && dims > 0 && row_bytes, done = 0;
    for (int i = 0; i < BUFFERS; i++) valid = valid && (size_t)b[i].len == bytes[i];
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        done = run(usable + choice, &job);
        if (done && b[SCORE].len && !usable[choice].fisher(&job, b[FACTORS].buf, b[SCORE].buf))
            job.log2_likelihood = NAN;
        Py_END_ALLOW_THREADS
    }
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(b + i);
    if (!valid) return PyErr_Format(PyExc_ValueError, "the buffers do not fit the model");
    return done ? PyFloat_FromDouble(job.log2_likelihood * M_LN2) : PyErr_NoMemory();
}

static PyObject *improve(PyObject *module, PyObject *args) {
    Py_buffer score, out;
    int choice;
    (void)module;
    if (!PyArg_ParseTuple(args, "iy*w*", &choice, &score, &out)) return NULL;
    int valid = choice >= 0 && choice < usable_count && score.len == out.len;
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        usable[choice].improve(score.buf, score.len / sizeof(float), out.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&score), PyBuffer_Release(&out);
    return valid ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the buffers differ in size");
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    const char *formats[] = {"[s]", "[ss]", "[sss]", "[ssss]"};
    const InstructionSet *u = usable;
    return Py_BuildValue(formats[usable_count - 1], u[0].name, u[1].name, u[2].name, u[3].name);
}

static PyMethodDef methods[] = {
    {"accumulate", accumulate, METH_VARARGS, NULL},
    {"improve", improve, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    find_instruction_sets();
    return PyModule_Create(&definition);
}
