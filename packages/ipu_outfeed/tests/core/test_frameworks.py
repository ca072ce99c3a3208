import json

import pytest

from trainrig.ipu_outfeed._core import frameworks
from trainrig.ipu_outfeed._core.stack import Functions

JSON = frameworks.Framework("json", "JSON")


@pytest.mark.parametrize("path", ["json:absent", "json.absent:loads", "json:JSONDecoder.absent"])
def test_a_missing_name_is_reported_with_the_framework_its_version_and_the_tool(path):
    assert frameworks.lookup(path) is None
    with pytest.raises(RuntimeError) as caught:
        JSON.require(path, tool="a tool")
    start = f"JSON {json.__version__} is not supported by a tool, as it has no json."
    assert str(caught.value).startswith(start)


def test_a_framework_is_running_only_while_it_calls():
    assert not JSON.is_running()
    assert json.loads("{}", object_hook=lambda _: JSON.is_running())


def test_a_function_is_not_taken_for_another_with_the_same_name_and_code():
    def twin():
        namespace = {}
        exec("def call(callback): return callback()", namespace)
        return namespace["call"]

    one, other = twin(), twin()
    assert one.__code__ == other.__code__
    assert one(Functions.of(one).running)
    assert not other(Functions.of(one).running)
