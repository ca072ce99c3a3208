/* Turns a call from XLA into jobs. jax/_primitive.py passes three dense, row-major arguments:
 *
 *   x         whose leading axes, if vmap added any, number slices with a mask each
 *   keys      one for each slice
 *   settings  a Settings, followed by one int64 unit stride for each axis of x */
#include "xla.h"

#include <string.h>

enum { ARG_X, ARG_KEYS, ARG_SETTINGS };

typedef struct {
    uint32_t seed_low, seed_high, offset_low, offset_high;
} Key;

typedef struct {
    int64_t dtype, threshold;
    double scale;
} Settings;

static const Isa *isa;
static int threads;

void xla_configure(const Isa *chosen, int count) {
    isa = chosen;
    threads = count;
}

/* XLA first calls a handler with no arguments, to ask which version of the interface it speaks. */
static void report_version(XlaMetadata *metadata) {
    metadata->version = (XlaVersion){
        .header = {.size = sizeof(XlaVersion)},
        .major = 0,
        .minor = XLA_MINOR_VERSION,
    };
    metadata->traits = 0;
}

/* Fills in all that the slices have in common, and returns the bytes in one of them. */
static int64_t describe_slice(Job *job, const XlaBuffer *x, int leading_axes, const char *packed) {
    /* Copied out, because an array of bytes need not be aligned. */
    Settings settings;
    memcpy(&settings, packed, sizeof settings);
    *job = (Job){
        .isa = isa,
        .dtype = (Dtype)settings.dtype,
        .rank = (int)x->rank - leading_axes,
        .threshold = (uint32_t)settings.threshold,
        .scale = settings.scale,
        .threads = threads,
        .new_output = true,
    };
    const char *unit_strides = packed + sizeof settings + leading_axes * sizeof(int64_t);
    memcpy(job->unit_stride, unit_strides, (size_t)job->rank * sizeof(int64_t));

    int64_t bytes = dtype_size(job->dtype);
    for (int axis = job->rank - 1; axis >= 0; axis--) {
        job->shape[axis] = x->shape[leading_axes + axis];
        job->x.stride[axis] = job->out.stride[axis] = bytes;
        bytes *= job->shape[axis];
    }
    return bytes;
}

static void *out_of_memory(const XlaCall *call) {
    XlaError error = {
        .header = {.size = sizeof error},
        .message = "out of memory",
        .code = XLA_RESOURCE_EXHAUSTED,
    };
    return call->api->create_error(&error);
}

void *xla_dropout(XlaCall *call) {
    const XlaExtension *extension = call->header.extension;
    if (extension && extension->type == XLA_METADATA_EXTENSION) {
        report_version(extension->metadata);
        return NULL;
    }
    const XlaBuffer *x = call->arguments.items[ARG_X];
    const XlaBuffer *keys = call->arguments.items[ARG_KEYS];
    const XlaBuffer *settings = call->arguments.items[ARG_SETTINGS];
    const XlaBuffer *out = call->results.items[0];

    const int leading_axes = (int)keys->rank - 1;
    int64_t slices = 1;
    for (int axis = 0; axis < leading_axes; axis++) slices *= x->shape[axis];
    Job job;
    const int64_t slice_bytes = describe_slice(&job, x, leading_axes, settings->data);

    for (int64_t slice = 0; slice < slices; slice++) {
        const Key *key = (const Key *)keys->data + slice;
        job.seed = key->seed_low | (uint64_t)key->seed_high << 32;
        job.offset = key->offset_low | (uint64_t)key->offset_high << 32;
        job.x.data = (char *)x->data + slice * slice_bytes;
        job.out.data = (char *)out->data + slice * slice_bytes;
        if (!job_run(&job)) return out_of_memory(call);
    }
    return NULL;
}
