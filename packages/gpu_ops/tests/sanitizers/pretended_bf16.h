/* Included before attention/attention.c, this has it offer the kernel of emulated_bf16.h. */
#include "../../csrc/cpu.h"

#define cpu_has_avx512_bf16 cpu_has_avx512
