"""The `trainrig-onnx` command."""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.metadata
import json
import logging
import os
import platform
import runpy
import signal
import sys
import time
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ._errors import ExportError, summary
from ._report import Report

_OK, _REFUSED, _BAD_INPUT, _CRASHED, _INTERRUPTED = 0, 1, 2, 3, 130
_DISTRIBUTIONS = (
    "trainrig-onnx-compat",
    "keras",
    "tensorflow",
    "tf2onnx",
    "onnx",
    "onnxruntime",
    "numpy",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trainrig-onnx",
        description="Keras to ONNX, verified or refused.",
        epilog="Exit status: 0 done; 1 the model was refused or the file is wrong; "
        "2 bad arguments or files; 3 unexpected error.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    export = commands.add_parser("export", help="convert a model and verify the result")
    verify = commands.add_parser("verify", help="check an ONNX file against a model")
    doctor = commands.add_parser("doctor", help="show versions, and the patches tf2onnx needs")
    for command, name in ((export, "OUT.onnx"), (verify, "FILE.onnx")):
        command.add_argument("model", metavar="MODEL", help=".keras file, .h5 file or SavedModel")
        command.add_argument("path", metavar=name)
        command.add_argument(
            "--inputs",
            type=Path,
            metavar="FILE",
            help="sample inputs: an .npy file, or an .npz file with one array per input",
        )
        command.add_argument(
            "--import",
            dest="modules",
            action="append",
            default=[],
            metavar="MODULE",
            help="module or .py file that registers custom layers; may be repeated",
        )
        command.add_argument("--tolerance", type=float, help="relative (default: by dtype)")
        command.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    export.add_argument("--opset", type=int, default=18, help="13 to 18 (default: 18)")
    export.add_argument("--no-verify", action="store_true", help="convert without checking")
    export.add_argument("--external-data", action="store_true", help="put weights in OUT.onnx.data")
    for command in (export, verify, doctor):
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    # A model's file does not depend on the back end that saved it, but tracing needs this one.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        with _session(progress=not getattr(args, "quiet", True)):
            result, text = _doctor() if args.command == "doctor" else _run(args)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        return _fail(error, args.json)
    print(json.dumps({"ok": True, **result}, indent=2) if args.json else text)
    return _OK


def _fail(error: Exception, as_json: bool) -> int:
    status, message = _CRASHED, f"unexpected {type(error).__name__}: {summary(error)}"
    if isinstance(error, ExportError | OSError | ValueError):
        status, message = _REFUSED if isinstance(error, ExportError) else _BAD_INPUT, str(error)
    print(f"trainrig-onnx: {message}", file=sys.stderr)
    if as_json:
        blame = {key: getattr(error, key, None) for key in ("layer", "op")}
        print(json.dumps({"ok": False, "error": message, **blame}, indent=2))
    return status


class _Progress(logging.Handler):
    def __init__(self, stream: Any) -> None:
        super().__init__()
        self.stream, self.start = stream, time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        seconds = time.monotonic() - self.start
        print(f"[{seconds:5.1f} s] {record.getMessage()}", file=self.stream, flush=True)


@contextlib.contextmanager
def _session(*, progress: bool) -> Iterator[None]:
    """Keep stdout for the result and stderr for progress, and clean up when terminated."""
    logger = logging.getLogger("trainrig.onnx_compat")
    with contextlib.ExitStack() as stack:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # The report has ours.
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        if progress:
            logger.addHandler(handler := _Progress(sys.stderr))
            stack.callback(logger.removeHandler, handler)
            stack.callback(logger.setLevel, logger.level)
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.setLevel(logging.INFO)
            logger.propagate = False
        yield


def _load_tensorflow() -> None:
    """Import TensorFlow without the notes that it writes before its logging is set up."""
    logging.getLogger("trainrig.onnx_compat").info("loading TensorFlow")
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            importlib.import_module("tensorflow").constant(0)
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _run(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    samples = _read_samples(args.inputs) if args.inputs else None
    if not Path(args.model).exists():  # Worth knowing before the seconds that TensorFlow takes.
        raise FileNotFoundError(f"{args.model} does not exist")
    _load_tensorflow()
    from . import export, verify

    for module in args.modules:
        _import(module)
    report: Report
    if args.command == "verify":
        report = verify(args.model, args.path, samples, tolerance=args.tolerance)
    else:
        report = export(
            args.model,
            args.path,
            samples,
            opset=args.opset,
            verify=not args.no_verify,
            tolerance=args.tolerance,
            external_data=args.external_data,
        )
    result = dataclasses.asdict(report)
    result["path"] = str(report.path)
    result["external_data"] = report.external_data and str(report.external_data)
    for key in ("inputs", "outputs"):
        result[key] = [tensor._asdict() for tensor in result[key]]
    return result, str(report)


def _import(module: str) -> None:
    is_file = module.endswith(".py")
    sys.path.append(str(Path(module).resolve().parent if is_file else Path.cwd()))
    try:
        if is_file:
            runpy.run_path(module, run_name=Path(module).stem)
        else:
            importlib.import_module(module)
    except Exception as error:  # It is the user's code, and may raise anything.
        raise ValueError(f"cannot import {module}: {summary(error)}") from error


def _read_samples(path: Path) -> Any:
    import numpy as np

    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            arrays = dict(loaded)
        if not all(isinstance(array, np.ndarray) for array in arrays.values()):
            raise ValueError("a zip file of something else")
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"cannot read {path}: expected a complete .npy or .npz file without Python objects"
        ) from error
    unnamed = [f"arr_{i}" for i in range(len(arrays))]
    by_position = len(arrays) == 1 or set(arrays) == set(unnamed)
    return list(arrays.values()) if by_position else arrays


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        # Such as TensorFlow installed as tensorflow-cpu.
        return str(getattr(sys.modules.get(name), "__version__", "unknown"))


def _doctor() -> tuple[dict[str, Any], str]:
    _load_tensorflow()
    from ._fixes import FIXES

    versions = {"python": platform.python_version()} | {n: _version(n) for n in _DISTRIBUTIONS}
    needed = {name: fix.is_needed() for name, fix in FIXES.items()}
    lines = [f"{name:22}{version}" for name, version in versions.items()] + [""]
    for name, fix in FIXES.items():
        lines.append(f"{name:18}{'needed' if needed[name] else 'not needed':12}{fix.purpose}")
    patches = [name for name in needed if needed[name]]
    return {"versions": versions, "needed_patches": patches}, "\n".join(lines)
