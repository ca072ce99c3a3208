/* The Python face of the CPU kernel; _native.pyi describes it.
 *
 * Python has checked the user's input, so this file only converts it. Each read_* function returns
 * false with a Python exception set. */
#include <Python.h>

#include "attention/binding.h"
#include "cpu.h"
#include "job.h"
#include "threads.h"
#include "xla.h"

/* The instruction sets that this CPU can run, best first. Python names one by its position. */
static const Isa *supported[3];
static int supported_count;

/* The positional arguments of run(). */
enum { ARG_KERNEL, ARG_JOB, ARG_SEED, ARG_OFFSET, ARG_OPERANDS, ARG_COUNT };

/* Its keyword arguments. The names are interned, as those in Python's source code are. */
enum { OPTION_THREADS, OPTION_IS_TORCH, OPTION_NEW_OUTPUT, OPTION_COUNT };
static const char *const option_texts[OPTION_COUNT] = {"threads", "is_torch", "new_output"};
static PyObject *option_names[OPTION_COUNT];

/* The items of the tuples in _job.py: a Job, the Operands and one Operand. */
enum { JOB_DTYPE, JOB_SHAPE, JOB_UNIT_STRIDES, JOB_THRESHOLD, JOB_SCALE, JOB_FIELD_COUNT };
enum { OPERAND_OUT, OPERAND_X, OPERAND_BIAS, OPERAND_RESIDUAL, OPERAND_COUNT };
enum { PAIR_ADDRESS, PAIR_STRIDES, PAIR_COUNT };

static void find_supported(void) {
    supported_count = 0;
#ifdef TRAINRIG_AVX512
    if (cpu_has_avx512()) supported[supported_count++] = &isa_avx512;
#endif
#ifdef TRAINRIG_X86
    if (cpu_has_avx2()) supported[supported_count++] = &isa_avx2;
#endif
    supported[supported_count++] = &isa_portable;
}

/* Reads a position in a table of `count` entries. */
static bool read_index(PyObject *object, int count, int *index) {
    const long value = PyLong_AsLong(object);
    *index = (int)value;
    if (value >= 0 && value < count) return true;
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "%ld is not below %d", value, count);
    return false;
}

/* Borrows the first `count` items of a tuple. */
static bool read_items(PyObject *tuple, int count, PyObject **items) {
    for (int i = 0; i < count; i++) {
        items[i] = PyTuple_GetItem(tuple, i);
        if (!items[i]) return false;
    }
    return true;
}

/* Reads one integer for each axis, multiplied by `factor`. */
static bool read_integers(PyObject *tuple, int rank, int64_t factor, int64_t *values) {
    for (int axis = 0; axis < rank; axis++) {
        PyObject *item = PyTuple_GetItem(tuple, axis);
        if (!item) return false;
        values[axis] = PyLong_AsLongLong(item) * factor;
    }
    return !PyErr_Occurred();
}

static bool read_job(PyObject *tuple, Job *job) {
    PyObject *fields[JOB_FIELD_COUNT];
    int dtype;
    if (!read_items(tuple, JOB_FIELD_COUNT, fields)) return false;
    if (!read_index(fields[JOB_DTYPE], DTYPE_COUNT, &dtype)) return false;
    const Py_ssize_t rank = PyTuple_Size(fields[JOB_SHAPE]);
    if (rank < 0) return false;
    if (rank > MAX_RANK) {
        PyErr_Format(PyExc_ValueError, "expected at most %d axes, got %zd", MAX_RANK, rank);
        return false;
    }
    job->dtype = (Dtype)dtype;
    job->rank = (int)rank;
    job->threshold = (uint32_t)PyLong_AsLong(fields[JOB_THRESHOLD]);
    job->scale = PyFloat_AsDouble(fields[JOB_SCALE]);
    return read_integers(fields[JOB_SHAPE], job->rank, /*factor=*/1, job->shape) &&
           read_integers(fields[JOB_UNIT_STRIDES], job->rank, /*factor=*/1, job->unit_stride);
}

/* Reads None, or an address and strides that count steps of `stride_bytes`. */
static bool read_operand(PyObject *object, int rank, int64_t stride_bytes, Operand *operand) {
    operand->data = NULL;
    if (object == Py_None) return true;
    PyObject *pair[PAIR_COUNT];
    if (!read_items(object, PAIR_COUNT, pair)) return false;
    operand->data = PyLong_AsVoidPtr(pair[PAIR_ADDRESS]);
    return read_integers(pair[PAIR_STRIDES], rank, stride_bytes, operand->stride);
}

static bool read_operands(PyObject *tuple, int64_t stride_bytes, Job *job) {
    PyObject *items[OPERAND_COUNT];
    return read_items(tuple, OPERAND_COUNT, items) &&
           read_operand(items[OPERAND_OUT], job->rank, stride_bytes, &job->out) &&
           read_operand(items[OPERAND_X], job->rank, stride_bytes, &job->x) &&
           read_operand(items[OPERAND_BIAS], job->rank, stride_bytes, &job->bias) &&
           read_operand(items[OPERAND_RESIDUAL], job->rank, stride_bytes, &job->residual);
}

/* Returns the option that a keyword names, or -1. Identity nearly always decides, and is quick. */
static int find_option(PyObject *name) {
    for (int option = 0; option < OPTION_COUNT; option++)
        if (name == option_names[option]) return option;
    for (int option = 0; option < OPTION_COUNT; option++)
        if (PyUnicode_CompareWithASCIIString(name, option_texts[option]) == 0) return option;
    return -1;
}

/* Sorts the values of a call's keywords into `options`. All of them are required, and Python lets
 * no call repeat one. */
static bool read_options(PyObject *names, PyObject *const *values, PyObject **options) {
    bool valid = names && PyTuple_Size(names) == OPTION_COUNT;
    for (int i = 0; valid && i < OPTION_COUNT; i++) {
        const int option = find_option(PyTuple_GetItem(names, i));
        valid = option >= 0;
        if (valid) options[option] = values[i];
    }
    if (!valid)
        PyErr_SetString(PyExc_TypeError, "run() takes the keywords threads, is_torch, new_output");
    return valid;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
                     PyObject *keywords) {
    if (count != ARG_COUNT)
        return PyErr_Format(PyExc_TypeError, "run() takes %d positional arguments", ARG_COUNT);
    PyObject *options[OPTION_COUNT];
    if (!read_options(keywords, args + ARG_COUNT, options)) return NULL;
    int kernel;
    if (!read_index(args[ARG_KERNEL], supported_count, &kernel)) return NULL;

    /* A conversion that fails here leaves an exception, which read_job then finds. */
    const bool is_torch = options[OPTION_IS_TORCH] == Py_True;
    Job job;
    job.isa = supported[kernel];
    job.seed = PyLong_AsUnsignedLongLongMask(args[ARG_SEED]);
    job.offset = PyLong_AsUnsignedLongLongMask(args[ARG_OFFSET]);
    job.threads = (int)PyLong_AsLong(options[OPTION_THREADS]);
    job.openmp = is_torch;
    job.new_output = options[OPTION_NEW_OUTPUT] == Py_True;
    if (!read_job(args[ARG_JOB], &job)) return NULL;
    const int64_t stride_bytes = is_torch ? dtype_size(job.dtype) : 1;
    if (!read_operands(args[ARG_OPERANDS], stride_bytes, &job)) return NULL;

    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = job_run(&job);
    Py_END_ALLOW_THREADS
    if (!done) return PyErr_NoMemory();
    return Py_NewRef(Py_None);
}

static PyObject *kernels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyTuple_New(supported_count);
    if (!names) return NULL;
    for (int i = 0; i < supported_count; i++) {
        PyObject *name = PyUnicode_FromString(supported[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) {
            Py_DECREF(names);
            return NULL;
        }
    }
    return names;
}

static PyObject *attend(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
    PyObject *index;
    int kernel;
    if (!PyArg_ParseTuple(args, "O", &index)) return NULL;
    if (!read_index(index, supported_count, &kernel)) return NULL;
    return python_attend(supported[kernel], keywords);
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
    return PyCapsule_New((void *)xla_dropout, /*name=*/NULL, /*destructor=*/NULL);
}

static PyMethodDef methods[] = {
    /* A fast call builds no tuple or dictionary of arguments, which counts on small tensors. */
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL | METH_KEYWORDS, NULL},
    {"kernels", kernels, METH_NOARGS, NULL},
    {"attend", (PyCFunction)(void (*)(void))attend, METH_VARARGS | METH_KEYWORDS, NULL},
    {"attention_kernels", python_attention_kernels, METH_NOARGS, NULL},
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
    for (int option = 0; option < OPTION_COUNT; option++) {
        option_names[option] = PyUnicode_InternFromString(option_texts[option]);
        if (!option_names[option]) return NULL;
    }
    return PyModuleDef_Init(&definition);
}
