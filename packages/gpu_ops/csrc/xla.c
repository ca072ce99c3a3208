#include "xla.h"

#include <string.h>

/* The third argument, as jax/_primitive.py packs it. One unit stride per axis follows. */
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

/* Arguments: x; a key of (seed low, seed high, offset low, offset high) for each index of x's
 * leading axes; the settings. All are dense and row-major. */
void *xla_dropout(XlaCall *call) {
    const XlaExtension *extension = call->header.extension;
    if (extension && extension->type == XLA_METADATA_EXTENSION) {
        XlaVersion *version = &extension->metadata->version;
        *version = (XlaVersion){{sizeof *version, NULL}, 0, XLA_MINOR_VERSION};
        extension->metadata->traits = 0;
        return NULL;
    }
    const XlaBuffer *x = call->arguments.items[0], *keys = call->arguments.items[1];
    const char *packed = call->arguments.items[2]->data;
    const int leading = (int)keys->rank - 1;
    Settings settings;
    memcpy(&settings, packed, sizeof settings);

    Job job = {
        .isa = isa,
        .dtype = (Dtype)settings.dtype,
        .rank = (int)x->rank - leading,
        .threshold = (uint32_t)settings.threshold,
        .scale = settings.scale,
        .threads = threads,
        .fresh = true,
    };
    memcpy(job.unit_stride, packed + sizeof settings + 8 * leading, 8 * (size_t)job.rank);
    int64_t bytes = dtype_size(job.dtype), slices = 1;
    for (int axis = job.rank - 1; axis >= 0; axis--) {
        job.shape[axis] = x->shape[leading + axis];
        job.x.stride[axis] = job.out.stride[axis] = bytes;
        bytes *= job.shape[axis];
    }
    for (int axis = 0; axis < leading; axis++) slices *= x->shape[axis];

    for (int64_t slice = 0; slice < slices; slice++) {
        const uint32_t *key = (const uint32_t *)keys->data + 4 * slice;
        job.seed = key[0] | (uint64_t)key[1] << 32;
        job.offset = key[2] | (uint64_t)key[3] << 32;
        job.x.data = (char *)x->data + slice * bytes;
        job.out.data = (char *)call->results.items[0]->data + slice * bytes;
        if (!job_run(&job)) {
            XlaError error = {{sizeof error, NULL}, "out of memory", XLA_RESOURCE_EXHAUSTED};
            return call->api->create_error(&error);
        }
    }
    return NULL;
}
