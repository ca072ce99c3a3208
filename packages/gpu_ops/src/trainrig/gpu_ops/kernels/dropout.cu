// out = residual + dropout(x + bias) on CUDA. _cuda_plan.py chooses the kernel and fills in Params.
//
// A pack is 16 bytes of elements, which a thread reads or writes in one access. A task is a pack, a
// pack in each of eight rows, or eight single elements, and a thread does one or two tasks.
//
// To keep up with a GPU's memory, a kernel has only a few instructions to spend on each byte. So
// none has a loop or a division, and each is compiled for one rank and one set of Options, which
// removes the code that it does not need. benchmarks/cuda_code.py counts what is left.
//
// No kernel uses a barrier, a shuffle or a CUDA header, so the tests can run this file on the host.
#include "philox.h"

typedef long long i64;
typedef unsigned long long u64;

#define METHOD __device__ __forceinline__
#define DEVICE static METHOD
#define UNROLL _Pragma("unroll")

// _cuda_plan.py has the same five numbers.
#define THREADS_PER_BLOCK 256
#define MAX_RANK 8
#define PACK_BYTES 16
#define TASKS_PER_THREAD 2 // in the flat, rows and strided kernels; in the others, one
#define RUN 8 // the rows or single elements in a task: as many as one block of Philox has units

// A byte times this is that byte eight times over.
#define EVERY_BYTE 0x0101010101010101ull

// What moves with a step along an axis: the four arrays, in elements; the number of the unit; and
// the position along the axis that runs follow.
enum { OUT, X, BIAS, RESIDUAL, UNIT, POSITION, COORDINATES };

enum Options {
    HAS_BIAS = 1,
    HAS_RESIDUAL = 2,
    GATHER_X = 4, // this input's elements do not form aligned packs, and are read one by one
    GATHER_BIAS = 8,
    GATHER_RESIDUAL = 16,
    SHARED = 32,   // the elements of a pack, or of a run of single ones, are all in one unit
    STRADDLE = 64, // a task's units may lie in two blocks of Philox
    TAIL = 128,    // the last thread block is for the elements after the last whole pack
};

// Python packs the fields of these two by position.
struct Axis {
    i64 size;                // in tasks
    u64 multiplier, shift;   // see `divide`
    i64 stride[COORDINATES]; // from one task to the next
};

struct Params {
    char *data[4];           // by OUT to RESIDUAL
    const u64 *seed_pointer; // if set, the seed is read from here, so a CUDA graph sees it change
    u64 seed, offset;
    double scale;
    float float_scale;
    unsigned threshold;
    i64 tasks;
    i64 length;                 // of the axis that runs follow; for flat and planes, of the array
    i64 item_step[COORDINATES]; // from one element of a pack to the next
    i64 run_step[COORDINATES];  // from one row or element of a run to the next
    Axis axis[MAX_RANK];        // innermost first
};

// A pack, as it is stored.
struct alignas(PACK_BYTES) Words {
    unsigned word[4];
};

// ---- What needs the device. On the host, the tests define these themselves. ----

#ifdef __CUDACC__
// Left to itself, NVRTC splits a store of 16-bit values into smaller ones.
DEVICE void store(Words *to, Words words) {
    const unsigned *w = words.word;
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :: "l"(__cvta_generic_to_global(to)), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
                 : "memory");
}

// Given an `if`, the compiler branches around each store, and works out its address anew inside.
#define STORE_IF(Type, ptx_type, constraint)                                                     \
    DEVICE void store_if(bool wanted, Type *to, Type value) {                                    \
        asm volatile("{.reg .pred w; setp.ne.u32 w, %0, 0; @w st.global." ptx_type " [%1], %2;}" \
                     :: "r"((unsigned)wanted), "l"(__cvta_generic_to_global(to)),                \
                        constraint(value)                                                        \
                     : "memory");                                                                \
    }
STORE_IF(unsigned short, "u16", "h")
STORE_IF(float, "f32", "f")
STORE_IF(double, "f64", "d")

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
DEVICE unsigned high_product(unsigned a, unsigned b) { return __umulhi(a, b); }
DEVICE u64 high_product(u64 a, u64 b) { return __umul64hi(a, b); }
DEVICE float from_half(unsigned short half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}
#if __CUDA_ARCH__ < 800
DEVICE unsigned short to_half(float value) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}
#endif
#endif

// ---- The dtypes. Each is `Stored` in memory, and widened to `Wide` for arithmetic. ----
//
// From sm_80 on, one instruction rounds two values to 16 bits each. PTX names the high one first.

struct float16 {
    typedef unsigned short Stored;
    typedef float Wide;
    DEVICE float widen(Stored bits) { return from_half(bits); }
    DEVICE float widen_high(unsigned pair) { return from_half(pair >> 16); }
    DEVICE Stored narrow(float value) { return (Stored)narrow_pair(value, 0); }
    DEVICE unsigned narrow_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
        unsigned pair;
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
#else
        return to_half(low) | (unsigned)to_half(high) << 16;
#endif
    }
};

struct bfloat16 {
    typedef unsigned short Stored;
    typedef float Wide;
    DEVICE float widen(Stored bits) { return __uint_as_float((unsigned)bits << 16); }
    DEVICE float widen_high(unsigned pair) { return __uint_as_float(pair & 0xFFFF0000); }
    DEVICE Stored narrow(float value) { return (Stored)narrow_pair(value, 0); }
#if __CUDA_ARCH__ >= 800
    DEVICE unsigned narrow_pair(float low, float high) {
        unsigned pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }
#else
    DEVICE unsigned narrow_pair(float low, float high) { return top(low) | top(high) << 16; }
    // To nearest even: adding 0x7FFF carries if the low half is above the tie, and on an odd value,
    // one more makes the tie carry too. A NaN could carry into the sign, so it is apart.
    DEVICE unsigned top(float value) {
        const unsigned quiet_nan = 0x7FFF;
        unsigned bits = __float_as_uint(value);
        return value != value ? quiet_nan : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    }
#endif
};

template <class T> struct Native {
    typedef T Stored;
    typedef T Wide;
    DEVICE T widen(T value) { return value; }
    DEVICE T narrow(T value) { return value; }
};

typedef Native<float> float32;
typedef Native<double> float64;

// Several elements, widened.
template <class T, int COUNT> struct Values {
    typename T::Wide item[COUNT];

    // Rounds each to the dtype, as storing and loading it would.
    METHOD void round() {
        if constexpr (sizeof(typename T::Stored) == 2) {
            UNROLL for (int i = 0; i < COUNT; i += 2) set_pair(i, pair(i));
        }
    }
    METHOD unsigned pair(int i) const { return T::narrow_pair(item[i], item[i + 1]); }
    METHOD void set_pair(int i, unsigned bits) {
        item[i] = T::widen((typename T::Stored)bits);
        item[i + 1] = T::widen_high(bits);
    }
};

// The kernels, and what they share. An Index holds any distance within the call's arrays. It has 32
// bits where that is enough, since arithmetic on 64 takes at least two instructions.
template <class T, class Index, class Unsigned> struct Kernels {
    typedef typename T::Stored Stored;
    typedef typename T::Wide Wide;
    static constexpr int PACK = PACK_BYTES / sizeof(Stored); // elements

    const Params &p;
    int rank;         // this and the next are constants on the device
    unsigned options;
    u64 seed;

    DEVICE Kernels start(const Params &p, int rank, unsigned options) {
        return {p, rank, options, p.seed_pointer ? *p.seed_pointer : p.seed};
    }

    METHOD bool has(unsigned option) const { return options & option; }

    // ---- Where a task is ----

    struct Place {
        Index at[COORDINATES];

        METHOD Place moved(const i64 *step, Index steps) const {
            Place place;
            UNROLL for (int c = 0; c < COORDINATES; c++)
                place.at[c] = at[c] + steps * (Index)step[c];
            return place;
        }
    };

    // The number of this thread's first task. Its next is THREADS_PER_BLOCK further on, so that in
    // each access a warp reads contiguous memory.
    METHOD Index first_task(int tasks_per_thread) const {
        return (Index)blockIdx.x * THREADS_PER_BLOCK * tasks_per_thread + threadIdx.x;
    }

    // number / axis.size, by a multiplication (Granlund and Montgomery, 1994).
    METHOD Index divide(Unsigned number, const Axis &axis) const {
        return (high_product(number, (Unsigned)axis.multiplier) + number) >> axis.shift;
    }

    // Takes a task's number apart into an index along each axis.
    METHOD Place locate(Index task) const {
        Place place = {};
        UNROLL for (int a = 0; a < MAX_RANK; a++) {
            if (a >= rank) break;
            Index outer = a + 1 < rank ? divide(task, p.axis[a]) : 0;
            place = place.moved(p.axis[a].stride, task - outer * (Index)p.axis[a].size);
            task = outer;
        }
        return place;
    }

    // The place of an element of dense arrays, if each element is the next unit.
    METHOD Place dense_place(Index element) const {
        return {{element, element, element, element, element, element}};
    }

    // ---- Which elements are kept ----

    METHOD u64 index_of(Index unit) const { return p.offset + (Unsigned)unit; }

    METHOD unsigned block_bits(u64 index) const {
        return philox_keep(seed, index / UNITS_PER_BLOCK, p.threshold);
    }

    // Bit j tells whether unit + j is kept, for j below `count`, which is 2, 4 or 8. Without
    // STRADDLE, the units start on a multiple of `count`.
    METHOD unsigned keep_bits(Index unit, int count) const {
        u64 index = index_of(unit);
        unsigned keep = block_bits(index);
        int skipped = index % UNITS_PER_BLOCK;
        if (!has(STRADDLE)) {
            skipped &= -count; // changes nothing, but shows the compiler that 8 units need no shift
        } else if (skipped + count > UNITS_PER_BLOCK) {
            // Eight units from unit 3 on, say, are five of one block and three of the next.
            keep |= block_bits(index + UNITS_PER_BLOCK) << UNITS_PER_BLOCK;
        }
        return (keep >> skipped) & ((1u << count) - 1);
    }

    // All ones if the unit is kept, and otherwise 0. This tests one field, and not all eight.
    METHOD unsigned shared_bits(Index unit) const {
        u64 index = index_of(unit), block = index / UNITS_PER_BLOCK;
        unsigned w[4] = {(unsigned)block, (unsigned)(block >> 32), 0, 0};
        philox(w, (unsigned)seed, (unsigned)(seed >> 32));
        unsigned word = index & 4 ? (index & 2 ? w[3] : w[2]) : (index & 2 ? w[1] : w[0]);
        unsigned field = index & 1 ? word >> 16 : word & 0xFFFF;
        return field >= p.threshold ? ~0u : 0;
    }

    // ---- Reading, computing and writing ----

    // Turns x into the result, short of its last rounding. The earlier steps each round to the
    // dtype, so the result is that of three separate operations. `read` loads an addend.
    template <int COUNT, class Read>
    METHOD void compute(Values<T, COUNT> &x, unsigned keep, Read read) const {
        if (has(HAS_BIAS)) {
            Values<T, COUNT> bias = read(BIAS);
            UNROLL for (int i = 0; i < COUNT; i++) x.item[i] = add(x.item[i], bias.item[i]);
            x.round();
        }
        Wide scale = sizeof(Wide) == sizeof(float) ? p.float_scale : p.scale;
        UNROLL for (int i = 0; i < COUNT; i++) {
            Wide scaled = multiply(x.item[i], scale);
            x.item[i] = (keep >> i) & 1 ? scaled : 0;
        }
        if (has(HAS_RESIDUAL)) {
            x.round();
            Values<T, COUNT> residual = read(RESIDUAL);
            UNROLL for (int i = 0; i < COUNT; i++) x.item[i] = add(residual.item[i], x.item[i]);
        }
    }

    METHOD Stored *address(int array, Place place) const {
        return (Stored *)p.data[array] + place.at[array];
    }

    // Of a run of single elements, only those from `first` to `last` exist. Each of the others is
    // read as the nearest that does, which takes fewer instructions than not to read it.
    struct Span {
        int first, last;

        METHOD int nearest(int i) const {
            if (i < first) i = first;
            return i < last ? i : last;
        }
    };

    METHOD Values<T, RUN> load_run(int array, Place place, Span span) const {
        Values<T, RUN> values;
        UNROLL for (int i = 0; i < RUN; i++)
            values.item[i] = T::widen(*address(array, place.moved(p.run_step, span.nearest(i))));
        return values;
    }

    METHOD void finish_run(Place place, Span span, Values<T, RUN> x, unsigned keep,
                           bool stores) const {
        compute(x, keep, [&](int array) { return load_run(array, place, span); });
        UNROLL for (int i = 0; i < RUN; i++) {
            const int nearest = span.nearest(i);
            Stored *out = address(OUT, place.moved(p.run_step, nearest));
            store_if(stores && nearest == i, out, T::narrow(x.item[i]));
        }
    }

    METHOD Words load_pack(int array, Place place) const {
        if (!has(GATHER_X << (array - X))) return *(const Words *)address(array, place);
        Stored items[PACK];
        UNROLL for (int i = 0; i < PACK; i++)
            items[i] = *address(array, place.moved(p.item_step, i));
        Words words;
        memcpy(&words, items, sizeof words);
        return words;
    }

    METHOD Values<T, PACK> widen(Words words) const {
        Values<T, PACK> values;
        if constexpr (sizeof values == sizeof words) {
            memcpy(&values, &words, sizeof words);
        } else {
            UNROLL for (int w = 0; w < 4; w++) values.set_pair(2 * w, words.word[w]);
        }
        return values;
    }

    // The result for one pack, given x's words there. Bit i of `keep` is item i's.
    METHOD Words pack_result(Place place, Words words, unsigned keep) const {
        Values<T, PACK> x = widen(words);
        compute(x, keep, [&](int array) { return widen(load_pack(array, place)); });
        if constexpr (sizeof x == sizeof words) {
            memcpy(&words, &x, sizeof words);
        } else {
            UNROLL for (int w = 0; w < 4; w++) words.word[w] = x.pair(2 * w);
        }
        return words;
    }

    METHOD void store_pack(Place place, Words words) const {
        store((Words *)address(OUT, place), words);
    }

    // ---- The kernels ----

    // Packs whose elements are consecutive units, or share one. The loads come first, to be under
    // way while Philox runs. Only where that could save them do they wait for it.
    template <class Locate> METHOD void run_packs(Locate place_of) const {
        const Index first = first_task(TASKS_PER_THREAD), last = (Index)p.tasks - 1;
        Place place[TASKS_PER_THREAD];
        Words words[TASKS_PER_THREAD] = {};
        unsigned keep[TASKS_PER_THREAD];
        UNROLL for (int k = 0; k < TASKS_PER_THREAD; k++) {
            // Past the end, a thread repeats the last task and stores nothing. With no branch
            // between its packs, they share Philox's keys.
            Index task = first + k * THREADS_PER_BLOCK;
            place[k] = place_of(task < last ? task : last);
            keep[k] = has(SHARED) ? shared_bits(place[k].at[UNIT]) : ~0u;
            if (keep[k]) words[k] = load_pack(X, place[k]);
        }
        UNROLL for (int k = 0; k < TASKS_PER_THREAD; k++) {
            if (!has(SHARED)) keep[k] = keep_bits(place[k].at[UNIT], PACK);
            words[k] = pack_result(place[k], words[k], keep[k]);
        }
        UNROLL for (int k = 0; k < TASKS_PER_THREAD; k++)
            if (first + k * THREADS_PER_BLOCK <= last) store_pack(place[k], words[k]);
    }

    METHOD bool is_in_tail_block() const { return has(TAIL) && blockIdx.x + 1 == gridDim.x; }

    // The elements of dense arrays after the last whole pack, one for each thread.
    template <class UnitOf> METHOD void run_tail(UnitOf unit_of) const {
        const Index element = (Index)p.tasks * PACK + threadIdx.x;
        if (element >= (Index)p.length) return;
        const Place place = dense_place(element);
        const Span only_one = {0, 0};
        finish_run(place, only_one, load_run(X, place, only_one), shared_bits(unit_of(element)),
                   /*stores=*/true);
    }

    // Dense, and each element is the next unit.
    METHOD void flat() const {
        if (is_in_tail_block()) return run_tail([](Index element) { return element; });
        run_packs([&](Index task) { return dense_place(task * PACK); });
    }

    // Rows of whole packs, with any strides between them.
    METHOD void rows() const {
        run_packs([&](Index task) { return locate(task); });
    }

    // Dense, in planes of axis[0].size elements that share a unit. A plane is longer than a pack.
    METHOD void planes() const {
        if (is_in_tail_block())
            return run_tail([&](Index element) { return divide(element, p.axis[0]); });
        Index task = first_task(1);
        if (task >= (Index)p.tasks) return;
        const Index element = task * PACK, plane = (Index)p.axis[0].size;
        Index unit = divide(element, p.axis[0]);
        Index left_in_plane = (unit + 1) * plane - element;

        // The pack has the end of one plane, and perhaps the start of the next.
        unsigned plane_bits = keep_bits(unit, 2);
        unsigned in_first = left_in_plane < PACK ? (1u << left_in_plane) - 1 : ~0u;
        unsigned keep = (plane_bits & 1 ? in_first : 0) | (plane_bits & 2 ? ~in_first : 0);
        Place place = dense_place(element);
        Words words = {};
        if (keep & ((1u << PACK) - 1)) words = load_pack(X, place);
        store_pack(place, pack_result(place, words, keep));
    }

    // A pack in each of eight rows, or in fewer at the end. Byte r of `keep` is row r's. All loads
    // come before the first store, to be in flight together.
    METHOD void run_rows(Place place, u64 keep) const {
        const Index rows_left = (Index)p.length - place.at[POSITION];
        Words words[RUN] = {};
        UNROLL for (int r = 0; r < RUN; r++)
            if (r < rows_left && keep) words[r] = load_pack(X, place.moved(p.run_step, r));
        UNROLL for (int r = 0; r < RUN; r++) {
            if (r >= rows_left) return;
            Place row = place.moved(p.run_step, r);
            store_pack(row, pack_result(row, words[r], (unsigned)(keep >> (8 * r))));
        }
    }

    // Channels-last, and a channel is a unit: one draw serves all eight rows, each of them a pixel.
    METHOD void channels() const {
        Index task = first_task(1);
        if (task >= (Index)p.tasks) return;
        Place place = locate(task);
        run_rows(place, keep_bits(place.at[UNIT], PACK) * EVERY_BYTE);
    }

    // Channels-last, and an element is a unit: the eight rows of a column are consecutive units.
    METHOD void transposed() const {
        Index task = first_task(1);
        if (task >= (Index)p.tasks) return;
        Place place = locate(task);
        u64 keep = 0;
        UNROLL for (int i = 0; i < PACK; i++) {
            // Bit r of column i has to become bit i of byte r. Copy its bits to every byte...
            u64 column = keep_bits(place.moved(p.item_step, i).at[UNIT], RUN) * EVERY_BYTE;
            // ...leave only bit r in byte r...
            column &= 0x8040201008040201;
            // ...and add 0x7F to each byte, which sets its top bit unless it is 0.
            column += 0x7F * EVERY_BYTE;
            keep |= ((column >> 7) & EVERY_BYTE) << i;
        }
        run_rows(place, keep);
    }

    // Any layout and alignment: a run of eight single elements, in one unit or one block of them.
    METHOD void strided() const {
        const Index first = first_task(TASKS_PER_THREAD), last = (Index)p.tasks - 1;
        UNROLL for (int k = 0; k < TASKS_PER_THREAD; k++) {
            const Index task = first + k * THREADS_PER_BLOCK;
            run_strided(locate(task < last ? task : last), /*stores=*/task <= last);
        }
    }

    METHOD void run_strided(Place place, bool stores) const {
        const u64 index = index_of(place.at[UNIT]);
        // Where the units start inside a block, the runs move back to the start of that block. The
        // first then begins before the axis does, and the plan allows for one more at the end.
        if (has(STRADDLE)) place = place.moved(p.run_step, -(int)(index % UNITS_PER_BLOCK));

        const Index position = place.at[POSITION], left = (Index)p.length - position;
        Span span;
        span.first = has(STRADDLE) && position < 0 ? -position : 0;
        span.last = (left < RUN ? left : RUN) - 1;
        const Values<T, RUN> x = load_run(X, place, span);
        const unsigned keep = has(SHARED) ? shared_bits(place.at[UNIT]) : block_bits(index);
        finish_run(place, span, x, keep, stores);
    }
};

template <class T> using Kernels32 = Kernels<T, int, unsigned>;
template <class T> using Kernels64 = Kernels<T, i64, u64>;

// Defines an entry point. _cuda.py appends a use of this for the one kernel that it needs. Where
// the seed lies is no option, so that capturing a graph compiles nothing that a warm-up did not.
// Room for four blocks on a multiprocessor leaves each thread 64 registers.
#define KERNEL(name, kind, dtype, index_bits, rank, options)                                  \
    extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK, 4) name(const Params p) { \
        Kernels##index_bits<dtype>::start(p, rank, options).kind();                           \
    }
