"""The `trainrig-onnx` command."""

import argparse
import dataclasses
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .._errors import ExportError, UnknownObject, summary
from .._report import Report
from .console import load_tensorflow, session
from .options import read_definitions, read_samples, read_shapes

_OK, _REFUSED, _BAD_INPUT, _CRASHED, _INTERRUPTED = 0, 1, 2, 3, 130
_OPTIONS = {
    "sample_inputs, or tf.TensorSpecs as input_signature": "--inputs",
    "sample_inputs": "--inputs",
    "input_signature": "--shape",
    "verify=False": "--no-verify",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_INPUT, f"trainrig-onnx: error: {message}; see {self.prog} --help\n")


def parser() -> argparse.ArgumentParser:
    parser = _Parser(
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
            "--shape",
            dest="shapes",
            action="append",
            default=[],
            metavar="[NAME=]SIZES",
            help="fix or free an input's axes, as in image=1,None,None,3; may be repeated",
        )
        command.add_argument(
            "--import",
            dest="modules",
            action="append",
            default=[],
            metavar="MODULE",
            help="module or .py file that defines custom layers; may be repeated",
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
    args = parser().parse_args(argv)
    # A model's file does not depend on the back end that saved it, but tracing needs this one.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        with session(progress=not getattr(args, "quiet", True)):
            result, text = _doctor() if args.command == "doctor" else _run(args)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        return _fail(error, args.json)
    print(json.dumps({"ok": True, **result}, indent=2) if args.json else text)
    return _OK


def _as_options(text: str) -> str:
    """Restate advice about the arguments of `export` as advice about the command's options."""
    for argument, option in _OPTIONS.items():
        text = re.sub(rf"(?<!\S){argument}(?=$|[ ;]|\. )", option, text)
    return text


def _fail(error: Exception, as_json: bool) -> int:
    status, message = _CRASHED, f"unexpected {type(error).__name__}: {summary(error)}"
    if isinstance(error, ExportError | OSError | ValueError):
        status, message = _REFUSED if isinstance(error, ExportError) else _BAD_INPUT, str(error)
    message = _as_options(message)
    print(f"trainrig-onnx: error: {message}", file=sys.stderr)
    if as_json:
        blame = {key: getattr(error, key, None) for key in ("layer", "op")}
        print(json.dumps({"ok": False, "error": message, **blame}, indent=2))
    return status


def _doctor() -> tuple[dict[str, Any], str]:
    load_tensorflow()
    from .doctor import doctor

    return doctor()


def _run(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    samples = read_samples(args.inputs) if args.inputs else None
    options = {"input_signature": read_shapes(args.shapes), "tolerance": args.tolerance}
    if not Path(args.model).exists():  # Worth knowing before the seconds that TensorFlow takes.
        raise FileNotFoundError(f"{args.model} does not exist")
    load_tensorflow()
    from .. import export, verify

    if args.command == "export":
        options.update(
            opset=args.opset, verify=not args.no_verify, external_data=args.external_data
        )
    command = export if args.command == "export" else verify
    report = _with_imports(args.modules, lambda: command(args.model, args.path, samples, **options))
    report = dataclasses.replace(report, warnings=tuple(map(_as_options, report.warnings)))
    result = dataclasses.asdict(report)
    result["path"] = str(report.path)
    result["external_data"] = report.external_data and str(report.external_data)
    for key in ("inputs", "outputs"):
        result[key] = [tensor._asdict() for tensor in result[key]]
    return result, str(report)


def _with_imports(modules: Sequence[str], work: Callable[[], Report]) -> Report:
    """Lend Keras the modules' own layers, and their other definitions as it misses them.

    Lending it all at once would let a script's `gelu` replace Keras's, where the model uses that.
    """
    import keras

    defined = {name: value for m in modules for name, value in read_definitions(m).items()}
    lent = {n: v for n, v in defined.items() if isinstance(v, type) and issubclass(v, keras.Layer)}
    while True:
        try:
            with keras.saving.custom_object_scope(lent):
                return work()
        except UnknownObject as error:
            if error.name not in defined:
                raise
            lent[error.name] = defined.pop(error.name)
