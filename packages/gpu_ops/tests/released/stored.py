"""Reads the files that write.py made with release 0.1.0."""

import json
import pickle
from pathlib import Path

FOLDER = Path(__file__).with_name("0.1.0")


def read_json(name):
    return json.loads((FOLDER / name).read_bytes())


def unpickle(name):
    return pickle.loads((FOLDER / name).read_bytes())


def assert_names_resolve(name, module):
    """Functions and classes pickle as the path of the private module that defines them."""
    stored = unpickle(name)
    assert stored
    for public_name, value in stored.items():
        assert value is getattr(module, public_name)
