"""The `trainrig-onnx` command: its arguments, its output and its exit status."""

import argparse
import dataclasses
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from .._errors import ExportError, IncompatibleFramework, UnknownObject, summary
from .._report import Report
from .console import Output, load_tensorflow, session
from .options import read_definitions, read_dynamic_axes, read_samples, read_shapes

# Exit statuses.
_OK = 0
_REFUSED = 1
_BAD_INPUT = 2
_CRASHED = 3
_INTERRUPTED = 130

# This package's messages give advice in terms of the arguments of `export`. These are the options
# to name instead. A phrase comes before any shorter one inside it.
_OPTION_FOR_ARGUMENT = {
    "sample_inputs, or tf.TensorSpecs as input_signature": "--inputs",
    "sample_inputs": "--inputs",
    "input_signature": "--shape",
    "verify=False": "--no-verify",
    "dynamic_axes": "--dynamic-axes",
    "channels_first": "--channels-first",
    "min_cosine": "--min-cosine",
}


class _Parser(argparse.ArgumentParser):
    """Answers a usage error with one line, where argparse prints the whole usage too."""

    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_INPUT, f"trainrig-onnx: error: {message}; see {self.prog} --help\n")


def parser() -> argparse.ArgumentParser:
    """Return the parser of the command line."""
    top = _Parser(
        prog="trainrig-onnx",
        description="Keras to ONNX, verified or refused.",
        epilog="Exit status: 0 done; 1 the model was refused or the file is wrong; "
        "2 bad arguments or files; 3 unexpected error or incompatible framework; 130 interrupted.",
    )
    commands = top.add_subparsers(dest="command", required=True)

    export = commands.add_parser("export", help="convert a model and verify the result")
    _add_model_arguments(export, path_name="OUT.onnx")
    export.add_argument("--opset", type=int, default=18, help="13 to 23 (default: 18)")
    export.add_argument("--no-verify", action="store_true", help="convert without checking")
    export.add_argument("--external-data", action="store_true", help="put weights in OUT.onnx.data")

    export.add_argument(
        "--dynamic-axes",
        action="append",
        default=[],
        metavar="NAME=AXES",
        help="free and name axes, as in tokens=0:batch,1:length; may be repeated",
    )

    verify = commands.add_parser("verify", help="check an ONNX file against a model")
    _add_model_arguments(verify, path_name="FILE.onnx")

    doctor = commands.add_parser("doctor", help="show versions, and the patches tf2onnx needs")

    for command in (export, verify, doctor):
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return top


def _add_model_arguments(command: argparse.ArgumentParser, path_name: str) -> None:
    """Add the arguments that `export` and `verify` share."""
    command.add_argument("model", metavar="MODEL", help=".keras file, .h5 file or SavedModel")
    command.add_argument("path", metavar=path_name, help="the ONNX file")
    command.add_argument(
        "--inputs",
        type=Path,
        metavar="FILE",
        help="sample inputs: an .npy file, or an .npz file with arrays named like the inputs or in "
        "their order",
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
        help="module or .py file that defines custom layers and functions; it is run, except for "
        "its __main__ block; may be repeated",
    )
    command.add_argument("--tolerance", type=float, help="relative (default: by dtype)")
    command.add_argument(
        "--precision",
        choices=["float32", "float16", "int8", "int4"],
        help="of the file, which is then judged by cosine and top-1 agreement",
    )
    command.add_argument("--min-cosine", type=float, help="to reach (default: by precision)")
    command.add_argument(
        "--channels-first", action="store_true", help="the file takes images as NCHW"
    )
    command.add_argument(
        "--backend",
        choices=["tensorflow", "jax", "torch"],
        help="the Keras back end that the model was trained on, and is checked on "
        "(default: tensorflow)",
    )
    command.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = parser().parse_args(argv)
    # A model's file does not say which back end saved it, and only this one needs no twin.
    os.environ["KERAS_BACKEND"] = getattr(args, "backend", None) or "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    try:
        if args.command == "doctor":
            with session(progress=False):
                output = _doctor()
        else:
            with session(progress=not args.quiet):
                output = _export_or_verify(args)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        return _fail(error, as_json=args.json)

    text = json.dumps({"ok": True, **output.fields}, indent=2) if args.json else output.text
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # A reader such as `head` has left. Without this, Python would fail to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return _OK


def _doctor() -> Output:
    load_tensorflow()
    from .doctor import doctor

    return doctor()


def _export_or_verify(args: argparse.Namespace) -> Output:
    # All that can be checked before the seconds that TensorFlow takes to load.
    samples = read_samples(args.inputs) if args.inputs else None
    options = {
        "input_signature": read_shapes(args.shapes),
        "tolerance": args.tolerance,
        "precision": args.precision,
        "min_cosine": args.min_cosine,
        "channels_first": args.channels_first,
    }
    if not Path(args.model).exists():
        raise FileNotFoundError(f"{args.model} does not exist")
    if args.command == "export":
        _check_is_no_input(Path(args.path), [args.inputs, *args.modules])
        options["dynamic_axes"] = read_dynamic_axes(args.dynamic_axes)
    load_tensorflow()

    tool: Callable[..., Report]
    if args.command == "export":
        from .._export import export

        tool = functools.partial(
            export, opset=args.opset, verify=not args.no_verify, external_data=args.external_data
        )
    else:
        from .._verify import verify

        tool = verify

    report = _with_imports(args.modules, lambda: tool(args.model, args.path, samples, **options))
    report = dataclasses.replace(
        report,
        warnings=tuple(map(_as_options, report.warnings)),
        not_covered=tuple(map(_as_options, report.not_covered)),
    )
    return Output(fields=_json_fields(report), text=str(report))


def _check_is_no_input(path: Path, inputs: Sequence[Path | str | None]) -> None:
    """Refuse to write over a file that an option names. `export` itself looks after the model."""
    target = path.expanduser()
    for name in filter(None, inputs):
        # --import also takes the name of a module in the current folder.
        for file in (Path(name), Path(f"{str(name).replace('.', '/')}.py")):
            if target.exists() and file.exists() and target.samefile(file):
                raise ValueError(f"{path} is an input of this command; name another file to write")


def _with_imports(modules: Sequence[str], work: Callable[[], Report]) -> Report:
    """Lend Keras the modules' own layers, and their other definitions if it misses them.

    Lending it all at once would let a script's `gelu` replace Keras's, where the model uses that.
    """
    import keras

    definitions: dict[str, Any] = {}
    for module in modules:
        definitions.update(read_definitions(module))

    lent = {}
    for name, value in definitions.items():
        if isinstance(value, type) and issubclass(value, keras.Layer):
            lent[name] = value

    try:
        with keras.saving.custom_object_scope(lent):
            return work()
    except UnknownObject as error:
        missed = {name: definitions[name] for name in error.names if name in definitions}
        if not missed:
            raise
    with keras.saving.custom_object_scope(lent | missed):
        return work()


def _json_fields(report: Report) -> dict[str, Any]:
    fields = dataclasses.asdict(report)
    fields["path"] = str(report.path)
    if report.external_data is not None:
        fields["external_data"] = str(report.external_data)
    # As objects, since JSON would make a list of each named tuple.
    fields["inputs"] = [tensor._asdict() for tensor in report.inputs]
    fields["outputs"] = [tensor._asdict() for tensor in report.outputs]
    fields["state"] = [state._asdict() for state in report.state]
    return fields


def _fail(error: Exception, *, as_json: bool) -> int:
    """Report an error on one line, and return the exit status for it."""
    message = str(error)
    if isinstance(error, IncompatibleFramework):  # No fault of the model or of the arguments.
        status = _CRASHED
    elif isinstance(error, ExportError):
        status = _REFUSED
    elif isinstance(error, OSError | ValueError):
        status = _BAD_INPUT
    else:
        status = _CRASHED
        message = f"unexpected {type(error).__name__}: {summary(error)}"

    message = _as_options(message)
    print(f"trainrig-onnx: error: {message}", file=sys.stderr)
    if as_json:
        layer = getattr(error, "layer", None)
        op = getattr(error, "op", None)
        print(json.dumps({"ok": False, "error": message, "layer": layer, "op": op}, indent=2))
    return status


def _as_options(text: str) -> str:
    """Restate advice about the arguments of `export` as advice about the command's options.

    Only whole words change, so the name of a file does not.

    >>> _as_options("cannot read sample_inputs.npy; pass sample_inputs")
    'cannot read sample_inputs.npy; pass --inputs'
    """
    for argument, option in _OPTION_FOR_ARGUMENT.items():
        text = re.sub(rf"(?<!\S){argument}(?=$|[ ;]|\. )", option, text)
    return text
