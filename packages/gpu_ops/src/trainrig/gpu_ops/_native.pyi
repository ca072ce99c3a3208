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

def attention_kernels() -> tuple[str, ...]:
    """Return the instruction sets on which this CPU can run attention, best first."""

# An address, a number from `ELEMENTS`, and the strides of (parts, batch, heads, rows, columns).
_Tensor = tuple[int, int, tuple[int, ...]]

def attend(
    mask_kernel: int,
    /,
    *,
    kernel: int,
    sizes: tuple[int, int, int, int, int, int, int],
    parts: int,
    threads: int,
    scale: float,
    causal: bool,
    seed: int,
    offset: int,
    threshold: int,
    keep_scale: float,
    query: _Tensor,
    key: _Tensor,
    value: _Tensor,
    bias: _Tensor | None,
    out: _Tensor | None = None,
    out_grad: _Tensor | None = None,
    query_grad: _Tensor | None = None,
    key_grad: _Tensor | None = None,
    value_grad: _Tensor | None = None,
    bias_grad: _Tensor | None = None,
) -> None:
    """Run one pass of attention, without the GIL. csrc/attention/attention.h has the details.

    Addresses, strides and sizes are trusted.

    Args:
        mask_kernel: A position in `kernels()`, for drawing the mask.
        kernel: A position in `attention_kernels()`.
        sizes: batch, heads, key heads, queries, keys, key width and value width. None is 0.
    """

def share_openmp(parallel: int, thread_number: int, /) -> None:
    """Take the addresses of an OpenMP runtime's GOMP_parallel and omp_get_thread_num."""

def xla_handler(kernel: int, threads: int, /) -> object:
    """Return a capsule for `jax.ffi.register_ffi_target`."""
