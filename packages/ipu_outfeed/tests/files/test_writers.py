import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_equal
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from trainrig.ipu_outfeed._files.writers import CsvWriter, TensorBoardWriter

from .steps import losses, read_csv, steps_of


def test_csv_keeps_every_bit_of_a_float(tmp_path):
    numbers = np.array([1 / 3, 1e-30, np.inf, np.nan], np.float32)
    CsvWriter(tmp_path / "new/a.csv", ["loss", "grad_norm"], None).write(losses(*numbers))
    rows = read_csv(tmp_path / "new/a.csv")
    assert_equal(np.array([row["loss"] for row in rows], np.float32), numbers)
    assert {row["grad_norm"] for row in rows} == {""}


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("ended", [True, False])
def test_csv_continues_an_earlier_file(tmp_path, start, newline, ended):
    path = tmp_path / "a.csv"
    text = f"{start}phase,epoch,batch,number,loss{newline}train,0,0,0,7.0{newline * ended}"
    path.write_bytes(text.encode())
    CsvWriter(path, ["loss"], None).write(losses(8))
    assert [row["loss"] for row in read_csv(path)] == ["7.0", "8.0"]


@pytest.mark.parametrize(
    "header", ['"phase","epoch","batch","number","loss"', "phase, epoch, batch, number, loss "]
)
def test_csv_continues_a_file_that_another_program_saved(tmp_path, header):
    (path := tmp_path / "a.csv").write_text(f"{header}\n")
    CsvWriter(path, ["loss"], None).write(losses(8))
    assert path.read_text().splitlines() == [header, "train,0,0,0,8.0"]


def test_csv_leaves_a_foreign_file_alone(tmp_path):
    (path := tmp_path / "a.csv").write_text("epoch,accuracy")
    with pytest.raises(FileExistsError, match="epoch,accuracy"):
        CsvWriter(path, ["loss"], None)
    assert path.read_text() == "epoch,accuracy"


@pytest.mark.parametrize(
    "start",
    [
        b"\n \r\nphase,epoch,batch,number,loss\n",
        b"phase,epoch,batch,number,loss\rtrain,0,0,0,7.0\r\n",
        b"phase,epoch,batch,number,loss\nentra\xeenement,0,0,0,7.0\n",
    ],
    ids=["empty lines first", "carriage returns", "a row in Latin-1"],
)
def test_csv_adds_to_an_edited_file_and_changes_none_of_its_bytes(tmp_path, start):
    (path := tmp_path / "a.csv").write_bytes(start)
    CsvWriter(path, ["loss"], None).write(losses(8))
    assert path.read_bytes() == start + b"train,0,0,0,8.0\n"


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ("phase,epoch,batch,number,loss\n".encode("utf-16"), "line is .*xff.*xfe.* in UTF-8"),
        (b"x" * 10_000, "line is 'x{80}', not"),
        (b"x" * 200_000, "no CSV file"),
        (b"\n \n", "line is '', not"),
    ],
    ids=["UTF-16", "a long line", "too long for the csv module", "blank"],
)
def test_csv_says_why_it_cannot_add_to_a_file(tmp_path, content, shown):
    (path := tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(FileExistsError, match=shown):
        CsvWriter(path, ["loss"], None)
    assert path.read_bytes() == content


def test_tensorboard_reads_each_step(tmp_path):
    writer = TensorBoardWriter(tmp_path, ["loss"], None)
    writer.write(losses(4, 5, phase="validation"))
    (path,) = (tmp_path / "validation").iterdir()
    points = [
        (event.step, value.tag, value.tensor.float_val[0])
        for event in EventFileLoader(str(path)).Load()
        for value in event.summary.value
    ]
    assert points == [(0, "step_loss", 4), (1, "step_loss", 5)]
    writer.close()


def test_tensorboard_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.summary", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[tensorboard\]"):
        TensorBoardWriter(tmp_path, ["loss"], None)


ON_A_FULL_DISK = """
import pathlib, resource, signal, numpy as np
from trainrig.ipu_outfeed import Step
from trainrig.ipu_outfeed._files.writers import CsvWriter

path, steps = pathlib.Path("a.csv"), [Step("train", 0, 0, 0, {"loss": np.array(90000.0)})] * 2
writer = CsvWriter(path, ["loss"], None)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
free = resource.getrlimit(resource.RLIMIT_FSIZE)
for room in range(40):
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + room, free[1]))
    try:
        writer.write(steps)
    except OSError as error:
        assert "a.csv" in str(error)
resource.setrlimit(resource.RLIMIT_FSIZE, free)
writer.write(steps)
"""


def test_csv_keeps_no_part_of_an_execution_that_did_not_fit(tmp_path):
    subprocess.run([sys.executable, "-B", "-c", ON_A_FULL_DISK], cwd=tmp_path, check=True)
    assert [row["loss"] for row in read_csv(tmp_path / "a.csv")] == ["90000.0"] * 2


def test_csv_takes_any_name_of_a_metric(tmp_path):
    name = 'f1, "macro"'
    for value in (1.0, 2.0):
        CsvWriter(tmp_path / "a.csv", [name], None).write(steps_of({name: np.array(value)}))
    assert [row[name] for row in read_csv(tmp_path / "a.csv")] == ["1.0", "2.0"]


def test_tensorboard_has_each_layers_figures(tmp_path):
    writer = TensorBoardWriter(tmp_path, [], None)
    writer.write(steps_of({"layers": {"head": {"grad_norm": np.array(2, np.float32)}}}))
    writer.close()
    (path,) = (tmp_path / "train").iterdir()
    values = [value for event in EventFileLoader(str(path)).Load() for value in event.summary.value]
    assert [(value.tag, value.tensor.float_val[0]) for value in values] == [
        ("step_grad_norm/head", 2)
    ]
