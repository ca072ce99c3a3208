"""The table of our handlers."""

import pkgutil
import sys

import pytest

from trainrig.onnx_compat._convert import handlers
from trainrig.onnx_compat._convert.handlers.registry import HANDLERS, handles


def test_no_module_is_forgotten_in_its_folders_imports():
    modules = pkgutil.walk_packages(handlers.__path__, f"{handlers.__name__}.")
    names = [module.name for module in modules]
    assert f"{handlers.__name__}.linalg.solves" in names
    assert [name for name in names if name not in sys.modules] == []


def test_second_handler_for_an_op_is_refused():
    first = HANDLERS["FloorMod"]
    with pytest.raises(ValueError, match="FloorMod is handled by floor_mod already"):
        handles("FloorMod")(lambda b, op: None)
    assert HANDLERS["FloorMod"] is first
