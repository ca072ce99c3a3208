cmake_minimum_required(VERSION 3.18...3.31)
project(trainrig_gpu_ops LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(Threads REQUIRED)

python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI
    csrc/isa_portable.c csrc/job.c csrc/layout.c csrc/mask.c csrc/module.c csrc/threads.c csrc/xla.c)
set_target_properties(_native PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_include_directories(_native PRIVATE src/trainrig/gpu_ops/kernels)
target_link_libraries(_native PRIVATE Threads::Threads)
# A fused multiply-add would round differently from one CPU to the next.
target_compile_options(_native PRIVATE -O3 -ffp-contract=off -Wall -Wextra)

# Only this file uses wider instructions, and it runs only where the CPU has them.
include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" TRAINRIG_X86)
if(TRAINRIG_X86)
    target_sources(_native PRIVATE csrc/isa_avx2.c)
    target_compile_definitions(_native PRIVATE TRAINRIG_X86)
    set_source_files_properties(csrc/isa_avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
endif()

install(TARGETS _native DESTINATION trainrig/gpu_ops)
