"""Compiles kernels as CuPy would, for any architecture and with no driver."""

from trainrig.gpu_ops import _cuda


def compile_for(architecture, *kernels):
    """Return the cubin, the PTX and the compiler's log."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(_cuda.source(*kernels), "dropout.cu", (), ())
    # CuPy adds -ftz=true to every compilation.
    options = [*_cuda.OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
    options.append("--diag-suppress=177")  # the functions of other dtypes go unused
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getCUBIN(program), nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise AssertionError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)
