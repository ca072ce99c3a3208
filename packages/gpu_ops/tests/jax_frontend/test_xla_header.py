"""csrc/xla.h restates a part of XLA's C interface, and has to agree with the original."""

import subprocess
from pathlib import Path

import jax

from trainrig import gpu_ops

MIRRORED = {
    ("XlaVersion", "Api_Version"): {"major": "major_version", "minor": "minor_version"},
    ("XlaMetadata", "Metadata"): {"version": "api_version", "traits": "traits"},
    ("XlaExtension", "Metadata_Extension"): {"type": "extension_base.type", "metadata": "metadata"},
    ("XlaError", "Error_Create_Args"): {"message": "message", "code": "errc"},
    ("XlaBuffer", "Buffer"): {"data": "data", "rank": "rank", "shape": "dims"},
    ("XlaApi", "Api"): {"create_error": "XLA_FFI_Error_Create"},
    ("XlaCall", "CallFrame"): {
        "header.extension": "extension_start",
        "api": "api",
        "arguments.items": "args.args",
        "results.items": "rets.rets",
    },
}


def test_our_structs_match_the_header_that_jaxlib_ships():
    claims = [
        f"offsetof({ours}, {field}) == offsetof(XLA_FFI_{theirs}, {their_field})"
        for (ours, theirs), fields in MIRRORED.items()
        for field, their_field in fields.items()
    ]
    claims += [
        "XLA_FFI_API_MAJOR == 0 && XLA_FFI_API_MINOR >= XLA_MINOR_VERSION",
        "XLA_METADATA_EXTENSION == XLA_FFI_Extension_Metadata",
        "XLA_RESOURCE_EXHAUSTED == XLA_FFI_Error_Code_RESOURCE_EXHAUSTED",
    ]
    source = '#include "xla.h"\n#include "xla/ffi/api/c_api.h"\n'
    source += "".join(f"static_assert({claim});\n" for claim in claims)
    folders = (
        jax.ffi.include_dir(),
        Path(__file__).parents[2] / "csrc",
        Path(gpu_ops.__file__).parent / "kernels",
    )
    command = ["c++", "-std=c++17", "-fsyntax-only", "-xc++", "-", *(f"-I{f}" for f in folders)]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
