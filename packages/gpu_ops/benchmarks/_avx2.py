"""Holds both torch and our kernels to AVX2 if the command line has --avx2.

Each library reads its variable once, so import this before any of them.
"""

import os
import sys

ONLY_AVX2 = "--avx2" in sys.argv
if ONLY_AVX2:
    os.environ.update(
        ATEN_CPU_CAPABILITY="avx2",
        MKL_ENABLE_INSTRUCTIONS="AVX2",
        ONEDNN_MAX_CPU_ISA="AVX2",
        TRAINRIG_GPU_OPS_KERNEL="avx2",
    )
