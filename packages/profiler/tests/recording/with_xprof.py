"""Checks against XProf itself, which is too large an install for the default run."""

import json
import shutil
import subprocess

import jax
import jax.numpy as jnp
import torch

from trainrig.profiler import StepTraceContext, load, record, start_server

from .test_server import work_in_every_capture


def with_xprof(code, *args):
    """Run code with the interpreter that has XProf, in a process free of TensorFlow."""
    with open(shutil.which("xprof")) as script:  # noqa: PTH123
        interpreter = script.readline()[2:].strip()
    done = subprocess.run(
        [interpreter, "-c", code, *map(str, args)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_xprof_opens_a_recording_of_several_frameworks(tmp_path):
    with record(tmp_path / "run.xplane.pb") as recording:
        for step in range(3):
            with StepTraceContext("train", step):
                jax.block_until_ready(jnp.ones((99, 99)) @ jnp.ones((99, 99)))
                torch.ones(4).erf()
    viewer = with_xprof(
        "import sys; from xprof.convert.raw_to_tool_data import xspace_to_tool_data as convert\n"
        "assert convert(sys.argv[1:], 'overview_page', {})[0]\n"
        "print(convert(sys.argv[1:], 'trace_viewer', {})[0])",
        recording.path,
    )
    names = [event.get("name", "") for event in json.loads(viewer)["traceEvents"]]
    assert names.count("aten::erf") == sum(name.split(" ")[0] == "train" for name in names) == 3
    assert any(name.startswith("PjitFunction") for name in names)


def test_xprof_captures_a_torch_job(tmp_path, monkeypatch):
    work_in_every_capture(monkeypatch)
    with start_server(0) as server:
        with_xprof(
            "import sys; from xprof.convert import _pywrap_profiler_plugin as plugin\n"
            "plugin.trace(sys.argv[1], sys.argv[2], '', True, 100, 1, {})",
            f"127.0.0.1:{server.port}",
            tmp_path,
        )
    assert any(load(tmp_path).events("aten::erf"))
