/* The Python face of the CPU kernel; _native.pyi describes it. Python checks the user's input. */
#include <Python.h>

#include "job.h"
#include "threads.h"
#include "xla.h"

#ifdef TRAINRIG_X86
#include <cpuid.h>
#endif

static const Isa *supported[2]; /* best first */
static int supported_count;

static void find_supported(void) {
    supported_count = 0;
#ifdef TRAINRIG_X86
    unsigned eax, ebx, ecx, edx;
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C)
        supported[supported_count++] = &isa_avx2;
#endif
    supported[supported_count++] = &isa_portable;
}

static bool read_index(PyObject *object, int count, int *index) {
    long value = PyLong_AsLong(object);
    *index = (int)value;
    if (value >= 0 && value < count) return true;
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "%ld is not below %d", value, count);
    return false;
}

static bool read_tuple(PyObject *tuple, int rank, int64_t factor, int64_t *values) {
    for (int i = 0; i < rank; i++) {
        PyObject *item = PyTuple_GetItem(tuple, i);
        if (!item) return false;
        values[i] = PyLong_AsLongLong(item) * factor;
    }
    return !PyErr_Occurred();
}

static bool read_operand(PyObject *pair, int rank, int64_t stride_bytes, Operand *operand) {
    operand->data = NULL;
    if (pair == Py_None) return true;
    PyObject *strides = PyTuple_GetItem(pair, 1);
    if (!strides) return false;
    operand->data = PyLong_AsVoidPtr(PyTuple_GetItem(pair, 0));
    return read_tuple(strides, rank, stride_bytes, operand->stride);
}

enum {
    KERNEL, THREADS, IS_TORCH, FRESH, DTYPE, SHAPE, UNIT_STRIDES, THRESHOLD, SCALE, SEED, OFFSET,
    OUT, X, BIAS, RESIDUAL, ARGUMENT_COUNT
};

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != ARGUMENT_COUNT)
        return PyErr_Format(PyExc_TypeError, "run() takes %d arguments", ARGUMENT_COUNT);
    Job job;
    int kernel, dtype;
    if (!read_index(args[KERNEL], supported_count, &kernel)) return NULL;
    if (!read_index(args[DTYPE], DTYPE_COUNT, &dtype)) return NULL;
    Py_ssize_t rank = PyTuple_Size(args[SHAPE]);
    if (rank < 0) return NULL;
    if (rank > MAX_RANK)
        return PyErr_Format(PyExc_ValueError, "expected at most %d axes, got %zd", MAX_RANK, rank);
    job.isa = supported[kernel];
    job.dtype = (Dtype)dtype;
    job.rank = (int)rank;
    job.threads = (int)PyLong_AsLong(args[THREADS]);
    job.openmp = args[IS_TORCH] == Py_True;
    job.fresh = args[FRESH] == Py_True;
    job.threshold = (uint32_t)PyLong_AsLong(args[THRESHOLD]);
    job.scale = PyFloat_AsDouble(args[SCALE]);
    job.seed = PyLong_AsUnsignedLongLongMask(args[SEED]);
    job.offset = PyLong_AsUnsignedLongLongMask(args[OFFSET]);
    int64_t stride_bytes = job.openmp ? dtype_size(job.dtype) : 1;
    if (!read_tuple(args[SHAPE], job.rank, 1, job.shape) ||
        !read_tuple(args[UNIT_STRIDES], job.rank, 1, job.unit_stride) ||
        !read_operand(args[OUT], job.rank, stride_bytes, &job.out) ||
        !read_operand(args[X], job.rank, stride_bytes, &job.x) ||
        !read_operand(args[BIAS], job.rank, stride_bytes, &job.bias) ||
        !read_operand(args[RESIDUAL], job.rank, stride_bytes, &job.residual))
        return NULL;
    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = job_run(&job);
    Py_END_ALLOW_THREADS
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *kernels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyTuple_New(supported_count);
    for (int i = 0; names && i < supported_count; i++) {
        PyObject *name = PyUnicode_FromString(supported[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyObject *share_openmp(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long parallel, thread_number;
    if (!PyArg_ParseTuple(args, "KK", &parallel, &thread_number)) return NULL;
    threads_share((void *)(uintptr_t)parallel, (void *)(uintptr_t)thread_number);
    Py_RETURN_NONE;
}

static PyObject *xla_handler(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *index;
    int kernel, threads;
    if (!PyArg_ParseTuple(args, "Oi", &index, &threads)) return NULL;
    if (!read_index(index, supported_count, &kernel)) return NULL;
    xla_configure(supported[kernel], threads);
    return PyCapsule_New((void *)xla_dropout, NULL, NULL);
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {"kernels", kernels, METH_NOARGS, NULL},
    {"share_openmp", share_openmp, METH_VARARGS, NULL},
    {"xla_handler", xla_handler, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "trainrig.gpu_ops._native",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void) {
    find_supported();
    return PyModuleDef_Init(&definition);
}
