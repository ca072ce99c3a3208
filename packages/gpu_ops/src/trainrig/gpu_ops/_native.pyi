"""The C extension, which csrc/module.c defines."""

from ._job import Job, Operands

def kernels() -> tuple[str, ...]:
    """Return the instruction sets that this CPU can run, best first."""

def run(
    kernel: int,
    job: Job,
    seed: int,
    offset: int,
    operands: Operands,
    /,
    *,
    threads: int,
    is_torch: bool,
    new_output: bool,
) -> None:
    """Write residual + dropout(x + bias) to `out`, without the GIL.

    Addresses and strides are trusted.

    Args:
        kernel: A position in `kernels()`.
        seed, offset: Taken modulo 2**64.
        operands: out, x, bias and residual.
        threads: The most to use. A small job takes fewer.
        is_torch: Strides count elements instead of bytes, and the threads are those of the OpenMP
            runtime given to `share_openmp`, if any.
        new_output: `out` is dense and has never been written, so huge pages will help it.
    """

def share_openmp(parallel: int, thread_number: int, /) -> None:
    """Take the addresses of an OpenMP runtime's GOMP_parallel and omp_get_thread_num."""

def xla_handler(kernel: int, threads: int, /) -> object:
    """Return a capsule for `jax.ffi.register_ffi_target`."""
