import pickle
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_equal

from trainrig.ipu_outfeed import read_shards
from trainrig.ipu_outfeed._files import shards
from trainrig.ipu_outfeed._files.shards import ShardWriter

from .steps import losses, read_csv, steps_of


@pytest.fixture(autouse=True)
def no_shard_ends_by_the_clock(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_SECONDS", np.inf)


def write_shards(folder, steps):
    writer = ShardWriter(folder, [], None)
    writer.write(steps)
    writer.flush()


def test_shards_round_trip_any_structure_and_shapes(tmp_path):
    rng = np.random.default_rng(0)
    values = [
        {
            "loss": np.array(rng.random()),
            "x": {
                "a/b": rng.integers(9, size=rng.integers(4, size=2)),
                "a": {"b": rng.random((i % 3, 2)) > 0.5},
                "../é:shapes": [rng.random(2), None],
            },
        }
        for i in range(20)
    ]
    steps = steps_of(*values) + losses(1, 2, phase="validation")
    write_shards(tmp_path, steps)
    assert_equal(list(read_shards(tmp_path)), steps)
    assert len(list(tmp_path.iterdir())) == 2


def test_shards_keep_the_dtype_of_an_array_from_another_process(tmp_path):
    ids = pickle.loads(pickle.dumps(np.array([16777217])))
    write_shards(tmp_path, steps_of({"x": ids}))
    assert next(read_shards(tmp_path)).values["x"].tolist() == [16777217]


def test_two_runs_in_one_folder_keep_each_others_shards(tmp_path, monkeypatch):
    save = np.savez

    def save_after_the_other(*args, **arrays):
        monkeypatch.setattr(np, "savez", save)
        shards._live_writers.clear()  # as in another process
        write_shards(tmp_path, losses(1))
        save(*args, **arrays)

    monkeypatch.setattr(np, "savez", save_after_the_other)
    write_shards(tmp_path, losses(2))
    assert [step.values["loss"] for step in read_shards(tmp_path)] == [2, 1]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_shards(tmp_path / "run", losses(1))
    assert [step.values["loss"] for step in read_shards("~/run")] == [1]


@pytest.mark.parametrize("change", [{"structure": "{"}, {"loss": [1.0]}, {"batch": [0]}])
def test_a_shard_whose_parts_disagree_is_named(tmp_path, change):
    write_shards(tmp_path, losses(1, 2))
    with np.load(path := tmp_path / "steps-000000.npz") as shard:
        arrays = dict(shard)
    np.savez(path, **arrays | change)
    with pytest.raises(ValueError, match="is damaged"):
        next(read_shards(tmp_path))


def test_a_shard_is_plain_numpy(tmp_path):
    rows = np.arange(10).reshape(5, 2).astype(ml_dtypes.bfloat16)
    write_shards(tmp_path, steps_of({"y_pred": rows[:3]}, {"y_pred": rows[3:]}))
    with np.load(tmp_path / "steps-000000.npz") as shard:
        assert shard["format_version"] == 1
        assert_equal(shard["y_pred"], np.arange(10).reshape(5, 2))


@pytest.mark.parametrize(
    ("limit", "value", "written"),
    [("SHARD_BYTES", 8, 4), ("SHARD_STEPS", 3, 3), ("SHARD_SECONDS", 0, 5)],
)
def test_shards_are_written_as_the_run_goes(tmp_path, monkeypatch, limit, value, written):
    monkeypatch.setattr(shards, limit, value)
    ShardWriter(tmp_path, [], None).write(losses(*range(5)))
    assert [step.number for step in read_shards(tmp_path)] == list(range(written))


def test_a_killed_process_keeps_what_it_wrote(tmp_path):
    code = """
        import os, pathlib, numpy as np
        from trainrig.ipu_outfeed import Step
        from trainrig.ipu_outfeed._files import shards, writers
        shards.SHARD_STEPS, shards.SHARD_SECONDS = 2, np.inf
        steps = [Step("train", 0, i, i, {"loss": np.array(i / 2)}) for i in range(5)]
        writers.CsvWriter(pathlib.Path("a.csv"), ["loss"], None).write(steps)
        shards.ShardWriter(pathlib.Path(), [], None).write(steps)
        os._exit(9)
    """
    assert (
        subprocess.run([sys.executable, "-c", textwrap.dedent(code)], cwd=tmp_path).returncode == 9
    )
    assert [float(row["loss"]) for row in read_csv(tmp_path / "a.csv")] == [0, 0.5, 1, 1.5, 2]
    assert [step.number for step in read_shards(tmp_path)] == [0, 1, 2, 3]


def test_a_second_run_adds_shards(tmp_path):
    write_shards(tmp_path, losses(1))
    write_shards(tmp_path, losses(2))
    assert [step.values["loss"] for step in read_shards(tmp_path)] == [1, 2]


def test_bad_shards_are_named(tmp_path):
    for folder in (tmp_path, tmp_path / "absent", __file__):
        with pytest.raises(FileNotFoundError, match="no steps"):
            read_shards(folder)
    np.savez(path := tmp_path / "steps-000000.npz", format_version=2)
    with pytest.raises(ValueError, match="format 2"):
        list(read_shards(tmp_path))
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(ValueError, match=r"steps-000000\.npz is damaged"):
        list(read_shards(tmp_path))


def test_a_gap_is_named_and_the_rest_is_read(tmp_path):
    for number in range(9):
        write_shards(tmp_path, losses(number))
    (tmp_path / "steps-000001.npz").unlink()
    with pytest.warns(RuntimeWarning, match=r"lacks steps-000001\.npz, so"):
        assert [step.values["loss"] for step in read_shards(tmp_path)] == [0, *range(2, 9)]
    (tmp_path / "steps-000008.npz").rename(tmp_path / "steps-99999999999.npz")
    with pytest.warns(RuntimeWarning, match="and 99999999987 more"):
        read_shards(tmp_path)


def test_a_lost_last_shard_is_named_also_after_a_later_run(tmp_path):
    for number in range(3):
        write_shards(tmp_path, losses(number))
    (tmp_path / "steps-000002.npz").unlink()
    with pytest.warns(RuntimeWarning, match=r"lacks steps-000002\.npz, so"):
        assert [step.values["loss"] for step in read_shards(tmp_path)] == [0, 1]
    write_shards(tmp_path, losses(3))
    with pytest.warns(RuntimeWarning, match=r"lacks steps-000002\.npz, so"):
        assert [step.values["loss"] for step in read_shards(tmp_path)] == [0, 1, 3]


def test_a_shard_from_before_the_comments_is_left_as_it_is(tmp_path):
    np.savez(path := tmp_path / "steps-000000.npz", format_version=1)
    before = path.read_bytes()
    write_shards(tmp_path, losses(1))
    assert path.read_bytes() == before


def test_any_flipped_bit_is_named_or_harmless(tmp_path):
    steps = losses(1, 2, 3)
    write_shards(tmp_path, steps)
    path = tmp_path / "steps-000000.npz"
    whole, rng, named = path.read_bytes(), np.random.default_rng(0), 0
    for place in rng.choice(len(whole), 500, replace=False):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            assert_equal(list(read_shards(tmp_path)), steps)
        except ValueError as error:
            named += path.name in str(error) or pytest.fail(str(error))
    assert named > 300


MANY_WRITERS = """
import multiprocessing, pathlib, numpy as np
from trainrig.ipu_outfeed import Step, read_shards
from trainrig.ipu_outfeed._files.shards import ShardWriter

def write(run):
    writer = ShardWriter(pathlib.Path(), [], None)
    for number in range(100):
        writer.write([Step("train", run, 0, number, {})])
        writer.flush()

held_back = ShardWriter(pathlib.Path(), [], None)
held_back.write([Step("train", 9, 0, 0, {})])
with multiprocessing.get_context("fork").Pool(3) as pool:
    pool.map(write, range(3))
steps = list(read_shards("."))
by_run = [[step.number for step in steps if step.epoch == run] for run in range(3)]
print(len(steps), by_run == [list(range(100))] * 3)
"""


def test_processes_that_share_a_folder_lose_and_repeat_nothing(tmp_path):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", MANY_WRITERS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "301 True\n", done.stderr


def test_a_shard_that_could_not_be_written_leaves_nothing_and_is_written_later(tmp_path):
    def fail(file, **arrays):
        file.write(b"half")
        raise OSError("no space left")

    writer = ShardWriter(tmp_path, [], None)
    writer.write(losses(1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np, "savez", fail)
        with pytest.raises(OSError, match="no space"):
            writer.flush()
    assert not list(tmp_path.iterdir())
    assert [step.values["loss"] for step in read_shards(tmp_path)] == [1]
