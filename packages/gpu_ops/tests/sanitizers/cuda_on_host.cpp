// Just enough of CUDA to run dropout.cu on the host, one thread after another.
#include <cstring>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)

static struct { unsigned x; } blockIdx, blockDim, threadIdx, gridDim;

template <class To, class From> static To reinterpret(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <class T> static void store(char *to, T words) { *(T *)to = words; }
template <class T> static T multiply(T a, T b) { return a * b; }
template <class T> static T add(T a, T b) { return a + b; }
static float from_half(unsigned short bits) { return reinterpret<_Float16>(bits); }
static unsigned short to_half(float value) { return reinterpret<unsigned short>((_Float16)value); }
static float __uint_as_float(unsigned bits) { return reinterpret<float>(bits); }
static unsigned __float_as_uint(float value) { return reinterpret<unsigned>(value); }

#include "kernels.cu" // written by the test, as _cuda.py gives it to NVRTC

extern "C" bool launch(void (*kernel)(Params), const char *bytes, size_t size, unsigned grid,
                       unsigned block, unsigned first_block) {
    Params params;
    if (size != sizeof params) return false;
    memcpy(&params, bytes, size);
    gridDim.x = grid;
    blockDim.x = block;
    for (blockIdx.x = first_block; blockIdx.x < grid; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < block; threadIdx.x++) kernel(params);
    return true;
}
