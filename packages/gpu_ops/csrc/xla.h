/* The kernel as a handler for XLA's foreign function interface.
 *
 * These structs mirror the leading fields of XLA's stable C ABI, so that building needs no jaxlib.
 * A test checks every offset against the header that jaxlib ships. */
#ifndef TRAINRIG_XLA_H
#define TRAINRIG_XLA_H

#include <stddef.h>

#include "job.h"

#define XLA_MINOR_VERSION 3
#define XLA_METADATA_EXTENSION 1
#define XLA_RESOURCE_EXHAUSTED 8

/* How most of XLA's structs begin: their own size, and a list of extensions. */
typedef struct {
    size_t size;
    void *extension;
} XlaHeader;

/* XLA_FFI_Api_Version */
typedef struct {
    XlaHeader header;
    int major, minor;
} XlaVersion;

/* XLA_FFI_Metadata */
typedef struct {
    size_t size;
    XlaVersion version;
    uint32_t traits;
} XlaMetadata;

/* XLA_FFI_Metadata_Extension */
typedef struct {
    size_t size;
    int type;
    void *next;
    XlaMetadata *metadata;
} XlaExtension;

/* XLA_FFI_Error_Create_Args */
typedef struct {
    XlaHeader header;
    const char *message;
    int code;
} XlaError;

/* XLA_FFI_Buffer */
typedef struct {
    XlaHeader header;
    int dtype;
    void *data;
    int64_t rank;
    int64_t *shape;
} XlaBuffer;

/* XLA_FFI_Args and XLA_FFI_Rets */
typedef struct {
    XlaHeader header;
    int64_t count;
    int *types;
    XlaBuffer **items;
} XlaBuffers;

/* XLA_FFI_Api */
typedef struct {
    XlaHeader header;
    XlaVersion version;
    void *internal;
    void *(*create_error)(XlaError *);
} XlaApi;

/* XLA_FFI_CallFrame */
typedef struct {
    XlaHeader header;
    const XlaApi *api;
    void *context;
    int stage;
    XlaBuffers arguments, results;
} XlaCall;

/* The instruction set and thread count belong to the process, not to a compiled program. */
void xla_configure(const Isa *isa, int threads);

/* The handler. Returns NULL, or an error that XLA made. */
void *xla_dropout(XlaCall *call);

#endif
