// out = residual + dropout(x + bias) on CUDA. _cuda_plan.py chooses the kernel and fills in Params.
//
// A task is the work of one thread. A pack is 16 bytes of elements, which a thread reads or writes
// in one access. Four kernels work on packs of dense arrays: flat, planes, channels and transposed.
// The fifth, strided, takes any layout. They differ in how they find the keep bits of their
// elements, which they then hand to run_pack or run_item.
//
// No kernel uses a barrier, a shuffle or a CUDA header, so the tests can run this file on the host.
#include "philox.h"

typedef long long i64;
typedef unsigned long long u64;

#define DEVICE static __device__ __forceinline__

// _cuda_plan.py has the same four numbers.
#define THREADS_PER_BLOCK 256
#define MAX_RANK 8
#define PACK_BYTES 16
#define ROWS_PER_TASK 8

// A byte times this is that byte eight times over.
#define EVERY_BYTE 0x0101010101010101ull

// What has strides: the four arrays, and the number of an element's unit.
enum { OUT, X, BIAS, RESIDUAL, UNIT, STRIDED_COUNT };

// Python packs these fields by position.
struct Params {
    char *data[4];           // by OUT to RESIDUAL; null for an absent bias or residual
    const u64 *seed_pointer; // if set, the seed is read from here, so a CUDA graph sees it change
    u64 seed, offset;
    double scale;
    i64 threshold;
    i64 count;                           // elements
    i64 tasks;                           // one per thread, if the grid is large enough
    i64 bias_period;                     // the dense kernels read bias[element % bias_period]
    i64 rank;                            // only for the strided kernel
    i64 size[MAX_RANK];                  // innermost axis first; each kernel says what it reads
    i64 stride[STRIDED_COUNT][MAX_RANK]; // only for the strided kernel; bytes, or units for UNIT
};

// A pack, as it is stored.
struct alignas(PACK_BYTES) Words {
    unsigned a, b, c, d;
};

// ---- What needs the device. On the host, the tests define these themselves. ----

#ifdef __CUDACC__
// Left to itself, NVRTC splits a store of 16-bit values into smaller ones.
DEVICE void store(char *to, Words words) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :: "l"(__cvta_generic_to_global(to)),
                    "r"(words.a), "r"(words.b), "r"(words.c), "r"(words.d)
                 : "memory");
}

// In PTX, because CuPy compiles with -ftz=true and the compiler may fuse a multiply into an add.
// Either would give other bits than the CPU does.
DEVICE float multiply(float a, float b) {
    asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
DEVICE float add(float a, float b) {
    asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
DEVICE double multiply(double a, double b) { return __dmul_rn(a, b); }
DEVICE double add(double a, double b) { return __dadd_rn(a, b); }
DEVICE float from_half(unsigned short half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}
DEVICE unsigned short to_half(float value) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}
#endif

// ---- The dtypes. Each is `Stored` in memory, and widened to `Wide` for arithmetic. ----

struct float16 {
    typedef unsigned short Stored;
    typedef float Wide;
    DEVICE float widen(Stored bits) { return from_half(bits); }
    DEVICE Stored narrow(float value) { return to_half(value); }
};

struct bfloat16 {
    typedef unsigned short Stored;
    typedef float Wide;
    DEVICE float widen(Stored bits) { return __uint_as_float((unsigned)bits << 16); }
    DEVICE Stored narrow(float value) {
#if __CUDA_ARCH__ >= 800
        Stored bits;
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
#else
        // To nearest even: adding 0x7FFF carries if the low half is above the tie, and on an odd
        // value, one more makes the tie carry too. A NaN could carry into the sign, so it is apart.
        const unsigned quiet_nan = 0x7FFF;
        unsigned bits = __float_as_uint(value);
        return value != value ? quiet_nan : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
#endif
    }
};

template <class T> struct Native {
    typedef T Stored;
    typedef T Wide;
    DEVICE T widen(T value) { return value; }
    DEVICE T narrow(T value) { return value; }
};

typedef Native<float> float32;
typedef Native<double> float64;

// ---- What the kernels share ----

template <class T> struct alignas(PACK_BYTES) Pack {
    enum { SIZE = PACK_BYTES / sizeof(typename T::Stored) };
    typename T::Stored item[SIZE];
};

// Each step rounds to the dtype, so the result is that of three separate operations.
template <class T> DEVICE typename T::Stored sum(typename T::Stored a, typename T::Stored b) {
    return T::narrow(add(T::widen(a), T::widen(b)));
}

template <class T>
DEVICE typename T::Stored drop(const Params &p, typename T::Stored x, bool keep) {
    typename T::Stored scaled = T::narrow(multiply(T::widen(x), (typename T::Wide)p.scale));
    return keep ? scaled : 0;
}

// Bit j tells whether unit + j is kept, for j below `count`, which is 8 at most.
DEVICE unsigned keep_bits(const Params &p, u64 seed, i64 unit, int count) {
    // `index >> 3` is the first unit's block, and `index & 7` its place in that block.
    u64 index = p.offset + unit;
    unsigned keep = philox_keep(seed, index >> 3, p.threshold);
    // Eight units from unit 3 on, say, are the last five of one block and three of the next.
    if ((int)(index & 7) + count > UNITS_PER_BLOCK)
        keep |= philox_keep(seed, (index >> 3) + 1, p.threshold) << UNITS_PER_BLOCK;
    return (keep >> (index & 7)) & ((1u << count) - 1);
}

// One element, given its byte distance in each array. A dropped one is not read.
template <class T> DEVICE void run_item(const Params &p, const i64 *at, bool keep) {
    typedef typename T::Stored Stored;
    Stored value = 0;
    if (keep) {
        value = *(const Stored *)(p.data[X] + at[X]);
        if (p.data[BIAS]) value = sum<T>(value, *(const Stored *)(p.data[BIAS] + at[BIAS]));
        value = drop<T>(p, value, /*keep=*/true);
    }
    if (p.data[RESIDUAL]) value = sum<T>(*(const Stored *)(p.data[RESIDUAL] + at[RESIDUAL]), value);
    *(Stored *)(p.data[OUT] + at[OUT]) = value;
}

template <class T> DEVICE Pack<T> load(const Params &p, int array, i64 element) {
    return *(const Pack<T> *)((const typename T::Stored *)p.data[array] + element);
}

// The pack that starts at `element`, given x's values there. Bit i of `keep` is item i's.
template <class T> DEVICE void run_pack(const Params &p, i64 element, Pack<T> x, unsigned keep) {
    if (p.data[BIAS]) {
        Pack<T> bias = load<T>(p, BIAS, element % p.bias_period);
        for (int i = 0; i < Pack<T>::SIZE; i++) x.item[i] = sum<T>(x.item[i], bias.item[i]);
    }
    for (int i = 0; i < Pack<T>::SIZE; i++) x.item[i] = drop<T>(p, x.item[i], (keep >> i) & 1);
    if (p.data[RESIDUAL]) {
        Pack<T> residual = load<T>(p, RESIDUAL, element);
        for (int i = 0; i < Pack<T>::SIZE; i++) x.item[i] = sum<T>(residual.item[i], x.item[i]);
    }
    Words words;
    memcpy(&words, &x, sizeof words);
    store(p.data[OUT] + element * sizeof(typename T::Stored), words);
}

// The elements after the last whole pack.
template <class T> DEVICE void run_tail(const Params &p, i64 element, unsigned keep) {
    const i64 size = sizeof(typename T::Stored);
    for (; element < p.count; element++, keep >>= 1) {
        i64 bytes = element * size;
        i64 bias_bytes = element % p.bias_period * size;
        i64 at[4] = {bytes, bytes, bias_bytes, bytes};
        run_item<T>(p, at, keep & 1);
    }
}

// ---- The kernels. Each function does one task. ----

// Dense, and each element is the next unit. The load is under way while Philox runs.
template <class T> DEVICE void flat(const Params &p, u64 seed, i64 task) {
    const int SIZE = Pack<T>::SIZE;
    i64 element = task * SIZE;
    if (element + SIZE > p.count) return run_tail<T>(p, element, keep_bits(p, seed, element, SIZE));
    Pack<T> x = load<T>(p, X, element);
    run_pack<T>(p, element, x, keep_bits(p, seed, element, SIZE));
}

// Dense, in planes of size[0] elements that share a unit. A pack that is all dropped is not read.
template <class T> DEVICE void planes(const Params &p, u64 seed, i64 task) {
    const int SIZE = Pack<T>::SIZE;
    const i64 plane = p.size[0];
    i64 element = task * SIZE;
    i64 unit = element / plane;
    i64 left_in_plane = (unit + 1) * plane - element;
    unsigned keep = 0;
    if (left_in_plane >= SIZE) {
        keep = keep_bits(p, seed, unit, 1) ? (1u << SIZE) - 1 : 0;
    } else {
        // The pack reaches into the next plane, or into several if planes are smaller than packs.
        unsigned plane_bits = keep_bits(p, seed, unit, plane >= SIZE ? 2 : SIZE);
        for (int i = 0; i < SIZE; i++) {
            keep |= (plane_bits & 1) << i;
            if (--left_in_plane == 0) {
                left_in_plane = plane;
                plane_bits >>= 1;
            }
        }
    }
    if (element + SIZE > p.count) return run_tail<T>(p, element, keep);
    run_pack<T>(p, element, keep ? load<T>(p, X, element) : Pack<T>(), keep);
}

// A task's place in dense channels-last samples, each of size[1] rows of size[0] channels. A row is
// a pixel, and its channels fill whole packs. A task is one pack of channels in eight rows.
template <class T> struct Rows {
    i64 sample, row, column; // of the task's first element
    int count;               // its rows: fewer than eight at the end of a sample

    // Neighbouring tasks take neighbouring packs, so that a warp reads contiguous memory. A band is
    // the eight rows that such tasks have in common.
    __device__ __forceinline__ Rows(const Params &p, i64 task) {
        i64 packs_per_row = p.size[0] / Pack<T>::SIZE;
        i64 bands_per_sample = (p.size[1] + ROWS_PER_TASK - 1) / ROWS_PER_TASK;
        i64 band = task / packs_per_row;
        sample = band / bands_per_sample;
        row = (band - sample * bands_per_sample) * ROWS_PER_TASK;
        column = (task - band * packs_per_row) * Pack<T>::SIZE;
        i64 rows_left = p.size[1] - row;
        count = rows_left < ROWS_PER_TASK ? (int)rows_left : ROWS_PER_TASK;
    }

    // Byte r of `keep` is row r's. All loads come before the first store, to be in flight together.
    __device__ __forceinline__ void run(const Params &p, u64 keep) const {
        i64 first = (sample * p.size[1] + row) * p.size[0] + column;
        Pack<T> x[ROWS_PER_TASK];
#pragma unroll
        for (int r = 0; r < ROWS_PER_TASK; r++)
            x[r] = r < count && keep ? load<T>(p, X, first + r * p.size[0]) : Pack<T>();
#pragma unroll
        for (int r = 0; r < ROWS_PER_TASK; r++)
            if (r < count) run_pack<T>(p, first + r * p.size[0], x[r], (unsigned)(keep >> (8 * r)));
    }
};

// Channels-last, and a channel is a unit: one draw serves all eight rows.
template <class T> DEVICE void channels(const Params &p, u64 seed, i64 task) {
    Rows<T> rows(p, task);
    u64 keep = keep_bits(p, seed, rows.sample * p.size[0] + rows.column, Pack<T>::SIZE);
    rows.run(p, keep * EVERY_BYTE);
}

// Channels-last, and an element is a unit: the eight rows of a column are consecutive units.
template <class T> DEVICE void transposed(const Params &p, u64 seed, i64 task) {
    Rows<T> rows(p, task);
    i64 unit = (rows.sample * p.size[0] + rows.column) * p.size[1] + rows.row;
    u64 keep = 0;
    for (int i = 0; i < Pack<T>::SIZE; i++, unit += p.size[1]) {
        // Bit r of column i has to become bit i of byte r. Copy the column's bits to every byte...
        u64 column = keep_bits(p, seed, unit, rows.count) * EVERY_BYTE;
        // ...leave only bit r in byte r...
        column &= 0x8040201008040201;
        // ...and add 0x7F to each byte, which sets its top bit unless it is 0.
        column += 0x7F * EVERY_BYTE;
        keep |= ((column >> 7) & EVERY_BYTE) << i;
    }
    rows.run(p, keep);
}

// Any layout and alignment, one element at a time.
template <class T> DEVICE void strided(const Params &p, u64 seed, i64 task) {
    // The task is the element's number. Take it apart into an index along each axis.
    i64 at[STRIDED_COUNT] = {};
#pragma unroll
    for (int axis = 0; axis < MAX_RANK; axis++) {
        if (axis >= p.rank) break;
        i64 outer = task / p.size[axis];
        i64 index = task - outer * p.size[axis];
        for (int array = 0; array < STRIDED_COUNT; array++)
            at[array] += index * p.stride[array][axis];
        task = outer;
    }
    run_item<T>(p, at, keep_bits(p, seed, at[UNIT], 1));
}

// Defines the entry point kind_dtype. If the grid is smaller than the work, a thread takes several
// tasks. _cuda.py appends a use of this for the one kernel it needs, which keeps the first call
// short.
#define KERNEL(kind, dtype)                                                                     \
    extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK)                             \
        kind##_##dtype(const Params p) {                                                        \
        u64 seed = p.seed_pointer ? *p.seed_pointer : p.seed;                                   \
        i64 task = (i64)blockIdx.x * blockDim.x + threadIdx.x;                                  \
        for (; task < p.tasks; task += (i64)gridDim.x * blockDim.x) kind<dtype>(p, seed, task); \
    }
