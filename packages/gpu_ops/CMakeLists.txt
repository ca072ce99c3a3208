cmake_minimum_required(VERSION 3.18...3.31)
project(trainrig_gpu_ops LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(Threads REQUIRED)

python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI
    csrc/isa_portable.c csrc/job.c csrc/layout.c csrc/mask.c csrc/module.c csrc/threads.c csrc/xla.c
    csrc/attention/attention.c csrc/attention/binding.c)
set_target_properties(_native PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_include_directories(_native PRIVATE src/trainrig/gpu_ops/kernels)
target_link_libraries(_native PRIVATE Threads::Threads)
# In dropout, a fused multiply-add would round differently from one CPU to the next.
target_compile_options(_native PRIVATE -O3 -ffp-contract=off -Wall -Wextra)

# Attention's sums depend on the width of the vectors anyway, so it may fuse.
function(add_attention_kernel name)
    target_sources(_native PRIVATE csrc/attention/${name}.c)
    set(options -ffp-contract=fast ${ARGN})
    set_source_files_properties(csrc/attention/${name}.c PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

add_attention_kernel(portable)

# Only the files below use wider instructions, and each runs only where the CPU has them.
include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" TRAINRIG_X86)
if(TRAINRIG_X86)
    target_sources(_native PRIVATE csrc/isa_avx2.c)
    target_compile_definitions(_native PRIVATE TRAINRIG_X86)
    set_source_files_properties(csrc/isa_avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
    add_attention_kernel(avx2 -mavx2 -mf16c -mfma)

    # A compiler may know a flag while its assembler lacks the instructions, so these use one each.
    include(CheckCSourceCompiles)
    set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
    list(JOIN avx512_flags " " CMAKE_REQUIRED_FLAGS)
    check_c_source_compiles("
        #include <immintrin.h>
        __m512i x;
        int main(void) { x = _mm512_permutexvar_epi16(x, x); }" TRAINRIG_AVX512)
    string(APPEND CMAKE_REQUIRED_FLAGS " -mavx512bf16")
    check_c_source_compiles("
        #include <immintrin.h>
        __m512 x;
        int main(void) { x = _mm512_dpbf16_ps(x, (__m512bh)x, (__m512bh)x); }" TRAINRIG_AVX512_BF16)

    if(TRAINRIG_AVX512)
        target_compile_definitions(_native PRIVATE TRAINRIG_AVX512)
        target_sources(_native PRIVATE csrc/isa_avx512.c)
        set_source_files_properties(csrc/isa_avx512.c PROPERTIES COMPILE_OPTIONS "${avx512_flags}")
        add_attention_kernel(avx512 ${avx512_flags})
    endif()
    if(TRAINRIG_AVX512 AND TRAINRIG_AVX512_BF16)
        target_compile_definitions(_native PRIVATE TRAINRIG_AVX512_BF16)
        add_attention_kernel(avx512_bf16 ${avx512_flags} -mavx512bf16)
    endif()
endif()

install(TARGETS _native DESTINATION trainrig/gpu_ops)
