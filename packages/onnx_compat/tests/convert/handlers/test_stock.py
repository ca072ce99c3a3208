"""Telling tf2onnx's handlers from the user's, and reporting their failures."""

import copy
import re

import pytest
import tensorflow as tf
import tf2onnx
from tf2onnx.handler import tf_op

from trainrig.onnx_compat import ExportError, export
from trainrig.onnx_compat._convert.handlers.stock import ops_with_user_handlers

from ...helpers import normal, op_types

ERFC = tf.function(lambda x: tf.math.erfc(x), autograph=False)


@pytest.fixture
def tables(monkeypatch):
    """tf2onnx's standard handlers, one table for each opset, as a copy that a test may change."""
    by_domain = {
        domain: list(map(copy.copy, tables)) for domain, tables in tf_op.get_opsets().items()
    }
    monkeypatch.setattr(tf_op, "_OPSETS", by_domain)
    return by_domain[""]


def test_every_handler_of_tf2onnx_is_known_as_its_own(tables):
    assert sum(map(len, tables)) > 200
    for table in tables:
        assert ops_with_user_handlers(table) == set()


def test_wrapper_of_a_custom_handler_is_the_users_under_any_name():
    def renamed_wrapper(graph, node, **options):
        pass

    # tf2onnx defines such a function for each of the `custom_op_handlers`.
    renamed_wrapper.__module__ = "tf2onnx.tfonnx"
    assert ops_with_user_handlers({"Erfc": (renamed_wrapper, {})}) == {"Erfc"}


def test_handler_registered_with_tf_op_goes_before_ours(path, tables):
    @tf_op("Erfc")
    class AsSine:
        @classmethod
        def version_13(cls, graph, node, **options):
            node.type = "Sin"

    export(ERFC, path, normal(2, 3), verify=False)
    assert op_types(path) == ["Sin"]


def test_failing_handler_is_an_error_that_names_its_op(path, tables):
    @tf_op("Erfc")
    class Broken:
        @classmethod
        def version_13(cls, graph, node, **options):
            raise ValueError("out of order")

    with pytest.raises(ExportError, match="Erfc failed in tf2onnx: out of order"):
        export(ERFC, path, normal(2, 3))


def test_tf2onnx_that_defines_its_handlers_differently_fails_loudly(path, tables):
    for table in tables:
        for op_type, (method, options) in table.items():
            table[op_type] = (method.__func__, options)

    version = re.escape(tf2onnx.__version__)
    with pytest.raises(ExportError, match=rf"export cannot run: tf2onnx {version} has no op handl"):
        export(ERFC, path, normal(2, 3))
