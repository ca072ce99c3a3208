"""The C sources, built with AddressSanitizer and UBSan."""

import platform
import subprocess
import sysconfig
from pathlib import Path

import pytest

from trainrig.gpu_ops import _cpu

from .. import sanitized

pytestmark = pytest.mark.slow

SOURCES = Path(__file__).parents[2] / "csrc"
KERNELS = SOURCES.parent / "src/trainrig/gpu_ops/kernels"

# The flags of each file that is only for x86-64, by the end of its name.
AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"]
X86_FLAGS = {
    "avx2": ["-mavx2", "-mf16c", "-mfma"],
    "avx512": AVX512,
    "avx512_bf16": [*AVX512, "-mavx512bf16"],
}

# Where the CPU has AVX-512 without its bfloat16 instructions, plain C stands in for those two.
EMULATE_BF16 = "avx512" in _cpu.attention_kernels and "avx512_bf16" not in _cpu.attention_kernels
if EMULATE_BF16:
    X86_FLAGS["avx512_bf16"] = [*AVX512, "-include", Path(__file__).with_name("emulated_bf16.h")]
    X86_FLAGS["attention"] = ["-include", Path(__file__).with_name("pretended_bf16.h")]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    is_x86 = platform.machine() == "x86_64"
    flags = [*sanitized.FLAGS, f"-I{sysconfig.get_path('include')}", f"-I{KERNELS}"]
    if is_x86:
        flags += ["-DTRAINRIG_X86", "-DTRAINRIG_AVX512", "-DTRAINRIG_AVX512_BF16"]

    objects = []
    for source in sorted(SOURCES.rglob("*.c")):
        own_flags = X86_FLAGS.get(source.stem.removeprefix("isa_"), [])
        if own_flags and not is_x86:
            continue
        objects.append(folder / f"{len(objects)}.o")
        command = ["gcc", "-Og", *flags, *own_flags, "-c", source, "-o", objects[-1]]
        subprocess.run(command, check=True)
    subprocess.run(["gcc", "-shared", *flags, *objects, "-o", folder / "cpu.so"], check=True)
    return folder / "cpu.so"


def test_dropout_and_attention(library):
    result = sanitized.run("tests.sanitizers.under_sanitizers", library)
    # The last check overruns an array on purpose, to show that the sanitizer was watching.
    kernels = ["avx512_bf16"] * EMULATE_BF16 + list(_cpu.attention_kernels)
    assert result.stdout == f"clean on {kernels}\n", result.stderr
    assert "heap-buffer-overflow" in result.stderr
