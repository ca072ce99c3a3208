"""What importing does, and how the package behaves when a part of it is missing."""

import contextlib
import os
import pickle
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import pytest

from trainrig import gpu_ops
from trainrig.gpu_ops import _cpu, _job, _rule, graph


def python(code, *, without=(), **env):
    """Run `code` in a new process in which the modules `without` cannot be imported."""
    start = f"import sys; sys.modules.update(dict.fromkeys({list(without)}))\n"
    command = [sys.executable, "-W", "always::RuntimeWarning", "-c", start + textwrap.dedent(code)]
    return subprocess.run(command, env=os.environ | env, text=True, capture_output=True)


def test_the_c_extension_was_built():
    assert gpu_ops.kernel() in ("avx512", "avx2", "portable")


def test_importing_loads_no_framework():
    code = "import trainrig.gpu_ops.graph; print({'torch', 'jax', 'cupy'} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


def test_a_front_end_is_imported_at_its_first_use():
    code = "from trainrig import gpu_ops; print(gpu_ops.torch.enable, gpu_ops.graph.Op)"
    assert python(code).stdout.startswith("<function enable")
    assert not hasattr(gpu_ops, "tensorflow")


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_missing_framework_names_its_extra(framework):
    result = python(f"import trainrig.gpu_ops.{framework}", without=[framework])
    assert f"trainrig-gpu-ops[{framework}]" in result.stderr


def test_missing_cupy_names_its_extras():
    code = "from trainrig.gpu_ops import _cuda; _cuda.launch(0, None, 'flat_float32', 1, b'0')"
    assert "[cuda12] or [cuda13]" in python(code, without=["cupy"]).stderr


TWO_CALLS = """
    from trainrig import gpu_ops
    print("imported", file=sys.stderr)
    print(gpu_ops.kernel(), *[gpu_ops.keep_mask(99, 0.5, seed=1).sum() for _ in range(2)])
"""


@pytest.mark.parametrize(("setting", "warnings"), [("", 1), ("numpy", 0)])
def test_the_fallback_warns_once_unless_it_was_asked_for(setting, warnings):
    result = python(
        TWO_CALLS, without=["trainrig.gpu_ops._native"], TRAINRIG_GPU_OPS_KERNEL=setting
    )
    kept = str(gpu_ops.keep_mask(99, 0.5, seed=1).sum())
    assert result.stdout.split() == ["numpy", kept, kept]
    assert result.stderr.startswith("imported")
    assert "circular" not in result.stderr
    assert result.stderr.count("has no C extension") == warnings


def test_an_unknown_kernel_is_refused():
    assert "portable, numpy; name one" in python(TWO_CALLS, TRAINRIG_GPU_OPS_KERNEL="sse").stderr


def test_threads_work_after_a_fork():
    code = """
        import os, numpy as np
        from trainrig.gpu_ops import dropout
        x = np.ones(4_000_000, np.float32)
        want = dropout(x, 0.5, seed=1)
        if not os.fork():
            os._exit(7 if (dropout(x, 0.5, seed=1) == want).all() else 1)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(code, OMP_NUM_THREADS="4").stdout == "7\n"


def test_the_version_is_the_distributions():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    assert gpu_ops.__version__ == project["project"]["version"]


def test_dir_shows_the_public_names():
    assert dir(gpu_ops) == sorted([*gpu_ops.__all__, "__version__"])
    assert dir(graph) == sorted(graph.__all__)


def test_an_error_reaches_another_process_whole():
    with pytest.raises(ValueError, match="between 0 and 1") as caught:
        gpu_ops.keep_mask(4, 2.0, seed=0)
    code = f"import pickle; print(repr(pickle.loads({pickle.dumps(caught.value)})))"
    assert python(code).stdout == f"{caught.value!r}\n"


@pytest.mark.parametrize(
    ("options", "accepted"),
    [
        ({"new_output": False, "is_torch": False, "threads": 1}, True),
        ({"".join(["thr", "eads"]): 1, "is_torch": False, "new_output": False}, True),
        ({"threads": 1, "is_torch": False, "fresh": False}, False),
        ({"threads": 1, "is_torch": False}, False),
        ({}, False),
    ],
)
def test_the_c_extension_takes_just_its_own_keywords_in_any_order(options, accepted):
    x = np.ones(4, np.float32)
    job = _job.describe(_rule.DTYPES.index("float32"), x.shape, axes=(0,), p=0.5)
    operand = (x.ctypes.data, x.strides)
    with contextlib.nullcontext() if accepted else pytest.raises(TypeError, match="keywords"):
        _cpu.run(job, 0, 0, (operand, operand, None, None), **options)
    assert x.tolist() == ([2, 0, 2, 2] if accepted else [1, 1, 1, 1])
