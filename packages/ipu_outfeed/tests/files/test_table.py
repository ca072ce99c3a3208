import sys
from pathlib import Path

import numpy as np
import pytest

from trainrig.ipu_outfeed import Step, read_shards, read_table
from trainrig.ipu_outfeed._files.shards import ShardWriter

from .steps import losses, steps_of


def write(folder, steps):
    writer = ShardWriter(folder, [], None)
    writer.write(steps)
    writer.flush()


def test_a_row_for_each_step_with_nulls_where_a_phase_lacks_a_value(tmp_path):
    train = {
        "loss": np.array(1, np.float32),
        "layers": {"block/dense": {"grad_norm": np.array(2.0)}},
        "f1": np.array([0.5, 0.25]),
        "y_true": np.zeros(3),
    }
    write(tmp_path, [*steps_of(train), Step("validation", None, 0, 0, {"loss": np.array(3.0)})])
    assert read_table(tmp_path).to_pydict() == {
        "phase": ["train", "validation"],
        "epoch": [0, None],
        "batch": [0, 0],
        "number": [0, 0],
        "loss": [1, 3],
        "layers/block/dense/grad_norm": [2, None],
        "f1": [[0.5, 0.25], None],
    }


@pytest.mark.parametrize("seed", range(8))
def test_a_row_for_each_example_has_what_the_steps_have(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values = []
    for size in rng.integers(4, size=12):
        length = rng.integers(2, 4)
        values.append(
            {
                "loss": np.array(0.5),
                "row": np.array([f"№{n}" for n in rng.integers(99, size=size)], "U64"),
                "y_true": rng.integers(9, size=(size, 1)),
                "y_pred": rng.random((size, length, 2)).astype(np.float16),
                "x": {"image": rng.random((size, 2, 0, 3))},
                "mask": rng.random((size, length)) > 0.5,
                "sample_weight": None,
            }
        )
    write(tmp_path, steps_of(*values))

    expected = []
    for step in read_shards(tmp_path):
        got = step.values
        for i, row in enumerate(got["row"]):
            position = dict(zip(Step._fields[:4], step, strict=False))
            cells = {"row": row, "y_true": got["y_true"][i, 0], "y_pred": got["y_pred"][i].tolist()}
            cells |= {"x/image": got["x"]["image"][i].tolist(), "mask": got["mask"][i].tolist()}
            expected.append(position | cells)
    assert read_table(tmp_path, per="example").to_pylist() == expected


def test_the_shards_of_the_first_release():
    table = read_table(Path(__file__).parents[1] / "released/0.1.0/shards", per="example")
    assert table["y_true"].to_pylist() == [0, 1, 2, 2]


def test_what_makes_no_table_is_named(tmp_path, monkeypatch):
    write(tmp_path, losses(1))
    with pytest.raises(ValueError, match="nothing per example"):
        read_table(tmp_path, per="example")
    with pytest.raises(ValueError, match="per must be"):
        read_table(tmp_path, per="row")
    write(tmp_path, steps_of({"loss": np.ones(2), "row": np.ones(2), "y_pred": np.ones(3)}))
    with pytest.raises(ValueError, match="do not fit one table"):
        read_table(tmp_path)
    with pytest.raises(ValueError, match="differ in their number of examples"):
        read_table(tmp_path, per="example")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[arrow\]"):
        read_table(tmp_path)
