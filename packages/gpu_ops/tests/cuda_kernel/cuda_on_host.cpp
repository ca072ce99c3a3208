// Just enough of CUDA to run dropout.cu on the host, one thread after another.
#include <cstring>

#define __device__
#define __forceinline__ inline

static struct { unsigned x; } blockIdx, threadIdx, gridDim;

template <class To, class From> static To reinterpret(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <class T> static void store(T *to, T words) { *to = words; }
template <class T> static void store_if(bool wanted, T *to, T value) {
    if (wanted) *to = value;
}
template <class T> static T multiply(T a, T b) { return a * b; }
template <class T> static T add(T a, T b) { return a + b; }
template <class T> static T high_product(T a, T b) {
    return (unsigned __int128)a * b >> 8 * sizeof(T);
}
static float from_half(unsigned short bits) { return reinterpret<_Float16>(bits); }
static unsigned short to_half(float value) { return reinterpret<unsigned short>((_Float16)value); }
static float __uint_as_float(unsigned bits) { return reinterpret<float>(bits); }
static unsigned __float_as_uint(float value) { return reinterpret<unsigned>(value); }

#include "dropout.cu"

// The device compiles a kernel for each rank and set of options. Here they are arguments, so that
// one build serves them all.
struct Launch {
    const char *kind;
    const Params *params;
    size_t params_size;
    int rank;
    unsigned options, grid, first_block;
};

template <class K> static bool run(const Launch &launch) {
    if (launch.params_size != sizeof(Params)) return false;
    void (K::*kind)() const = nullptr;
#define CHOOSE(name) if (!strcmp(launch.kind, #name)) kind = &K::name;
    CHOOSE(flat) CHOOSE(rows) CHOOSE(planes) CHOOSE(channels) CHOOSE(transposed) CHOOSE(strided)

    const K kernels = K::start(*launch.params, launch.rank, launch.options);
    gridDim.x = launch.grid;
    for (blockIdx.x = launch.first_block; blockIdx.x < launch.grid; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < THREADS_PER_BLOCK; threadIdx.x++) (kernels.*kind)();
    return true;
}

#define EXPORT(dtype, bits)                                      \
    extern "C" bool run_##dtype##_##bits(const Launch *launch) { \
        return run<Kernels##bits<dtype>>(*launch);               \
    }
#define EXPORT_BOTH(dtype) EXPORT(dtype, 32) EXPORT(dtype, 64)

EXPORT_BOTH(float16)
EXPORT_BOTH(bfloat16)
EXPORT_BOTH(float32)
EXPORT_BOTH(float64)
