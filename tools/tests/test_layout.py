import pytest

import layout

HOME = "src/trainrig/toy"


@pytest.mark.parametrize("folder", [f"{HOME}/_core", "tests/core"])
def test_a_folder_may_have_twenty_modules(repository, folder):
    for number in range(20):
        repository.write(f"{folder}/module{number}.py", "")
    assert layout.problems(repository.project) == []
    repository.write(f"{folder}/one_more.py", "")
    [problem] = layout.problems(repository.project)
    assert problem.startswith(f"{folder}: 21 modules")


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("from .values import _LIMIT", "trainrig.toy._core.values._LIMIT is private to its"),
        ("from .._files import _open", "trainrig.toy._files._open is private to its"),
        ("from trainrig.toy._files import _open", "trainrig.toy._files._open is private to its"),
        ("def lazy(): from trainrig import hooks", "trainrig.hooks is in a sibling"),
        ("from ...hooks import watch", "trainrig.hooks.watch is in a sibling"),
        ("import torch._dynamo", "torch._dynamo is a private API"),
        ("from torch.utils import _pytree", "torch.utils._pytree is a private API"),
        ("from keras.src import backend", "keras.src.backend is a private API"),
    ],
)
def test_a_forbidden_import_is_named_with_its_line(repository, statement, expected):
    repository.write(f"{HOME}/_core/user.py", f"import os\n{statement}\n")
    [problem] = layout.problems(repository.project)
    assert problem.startswith(f"{HOME}/_core/user.py:2: {expected}")


def test_private_modules_of_our_own_and_private_apis_in_their_place_pass(repository):
    repository.write(f"{HOME}/_files.py", "from __future__ import annotations")
    repository.write(f"{HOME}/_native.pyi", "")
    repository.write(f"{HOME}/_core/user.py", "from .. import _core, _files, _native, __version__")
    repository.write(f"{HOME}/_core/torch_private.py", "import torch._dynamo")
    assert layout.problems(repository.project) == []
