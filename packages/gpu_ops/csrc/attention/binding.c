/* Converts Python's arguments into an Attention. Python has checked the user's input. */
#include "binding.h"

#include "attention.h"

/* Asking the CPU is slow in a virtual machine, so the first use keeps the answer. */
static const AttentionIsa *supported[MAX_ATTENTION_ISAS];
static int supported_count;

static int count_supported(void) {
    if (supported_count == 0) supported_count = attention_find_supported(supported);
    return supported_count;
}

PyObject *python_attention_kernels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    PyObject *names = PyTuple_New(count_supported());
    if (!names) return NULL;
    for (int i = 0; i < count_supported(); i++) {
        PyObject *name = PyUnicode_FromString(supported[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) {
            Py_DECREF(names);
            return NULL;
        }
    }
    return names;
}

/* An "O&" converter for None, or an address, an element type and five strides in elements. */
static int read_tensor(PyObject *object, void *result) {
    if (object == Py_None) return true;
    unsigned long long address;
    int element;
    long long part, batch, head, row, column;
    if (!PyArg_ParseTuple(object, "Ki(LLLLL)", &address, &element, &part, &batch, &head, &row,
                          &column))
        return false;
    const int size = element_size((Element)element);
    *(Tensor *)result = (Tensor){
        .data = (char *)(uintptr_t)address,
        .element = (Element)element,
        .part_step = part * size,
        .batch_step = batch * size,
        .head_step = head * size,
        .row_step = row * size,
        .column_step = column * size,
    };
    return true;
}

/* An "O&" converter for the sizes of a call. */
static int read_sizes(PyObject *object, void *result) {
    Attention *call = result;
    long long batch, heads, key_heads, queries, keys, key_width, value_width;
    if (!PyArg_ParseTuple(object, "LLLLLLL", &batch, &heads, &key_heads, &queries, &keys,
                          &key_width, &value_width))
        return false;
    call->batch = batch;
    call->heads = heads;
    call->key_heads = key_heads;
    call->queries = queries;
    call->keys = keys;
    call->key_width = key_width;
    call->value_width = value_width;
    return true;
}

PyObject *python_attend(const Isa *mask_isa, PyObject *keywords) {
    static char *names[] = {
        "kernel", "sizes", "parts", "threads", "scale", "causal",
        "seed", "offset", "threshold", "keep_scale",
        "query", "key", "value", "bias",
        "out", "out_grad", "query_grad", "key_grad", "value_grad", "bias_grad", NULL,
    };
    Attention call = {.mask_isa = mask_isa};
    int kernel, parts, causal;
    unsigned long long seed, offset;
    unsigned threshold;

    PyObject *no_positional = PyTuple_New(0);
    if (!no_positional) return NULL;
    /* The format has a line for each line of `names`. */
    const bool parsed = PyArg_ParseTupleAndKeywords(
        no_positional, keywords,
        "iO&iifp"
        "KKIf"
        "O&O&O&O&"
        "|O&O&O&O&O&O&:attend",
        names,
        &kernel, read_sizes, &call, &parts, &call.threads, &call.scale, &causal,
        &seed, &offset, &threshold, &call.keep_scale,
        read_tensor, &call.query, read_tensor, &call.key, read_tensor, &call.value,
        read_tensor, &call.bias,
        read_tensor, &call.out, read_tensor, &call.out_grad, read_tensor, &call.query_grad,
        read_tensor, &call.key_grad, read_tensor, &call.value_grad, read_tensor, &call.bias_grad);
    Py_DECREF(no_positional);
    if (!parsed) return NULL;
    if (kernel < 0 || kernel >= count_supported())
        return PyErr_Format(PyExc_ValueError, "%d is not below %d", kernel, count_supported());
    call.parts = parts;
    call.causal = causal;
    call.seed = seed;
    call.offset = offset;
    call.threshold = threshold;

    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = attention_run(&call, supported[kernel]);
    Py_END_ALLOW_THREADS
    if (!done) return PyErr_NoMemory();
    return Py_NewRef(Py_None);
}
