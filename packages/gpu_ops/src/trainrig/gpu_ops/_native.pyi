def kernels() -> tuple[str, ...]:
    """Return the instruction sets that this CPU can run, best first."""

def run(
    kernel: int,
    threads: int,
    is_torch: bool,
    fresh: bool,
    dtype: int,
    shape: tuple[int, ...],
    unit_strides: tuple[int, ...],
    threshold: int,
    scale: float,
    seed: int,
    offset: int,
    out: tuple[int, tuple[int, ...]],
    x: tuple[int, tuple[int, ...]],
    bias: tuple[int, tuple[int, ...]] | None,
    residual: tuple[int, tuple[int, ...]] | None,
    /,
) -> None:
    """Write residual + dropout(x + bias) to `out`, without the GIL.

    Each array is an address and strides, which are trusted. Strides count bytes, or elements with
    `is_torch`, which also runs on the shared OpenMP pool. `fresh` says that `out` is newly
    allocated. `seed` and `offset` are taken modulo 2**64.
    """

def share_openmp(parallel: int, thread_number: int, /) -> None:
    """Take the addresses of an OpenMP runtime's GOMP_parallel and omp_get_thread_num."""

def xla_handler(kernel: int, threads: int, /) -> object:
    """Return a capsule for `jax.ffi.register_ffi_target`."""
