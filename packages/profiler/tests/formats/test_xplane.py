"""The column decoder, against protobuf's reading of one event at a time, on seeded random files."""

import random

import pytest

from trainrig.profiler import TraceError, load
from trainrig.profiler._formats import schema, xplane
from trainrig.profiler._formats.planes import PlaneReader
from trainrig.profiler._model.columns import HOST

STATS = ["hlo_op", "program_id", "hlo_module", "step_num", "unwanted"]


def space_of(events, type_ids=(1,), first_stat_id=1, name=HOST):
    half = len(events) // 2
    plane = {
        "name": name.encode(),
        "lines": [
            {"events": [schema.Event(**event).SerializeToString() for event in part]}
            for part in (events[:half], [], events[half:])
        ],
        "event_metadata": [{"key": key, "value": {"name": b"op %d" % key}} for key in type_ids],
        "stat_metadata": [
            {"key": key, "value": {"name": name.encode()}}
            for key, name in enumerate(STATS, first_stat_id)
        ],
    }
    return schema.Space(planes=[plane])


def random_space(draw):
    type_ids = draw.choice([[1, 2, 3], [0, 1, 2], [5, 127, 2**40], [-4, 1]])
    first_stat_id, programs = draw.choice([0, 1, 1, 125]), draw.choice([1, 1, 3])
    durations, odd = draw.choice([[0, 900], [0, 127, 900]]), draw.choice([0, 0, 0.01])
    events = []
    for index in range(4000):
        type_id, program = draw.choice(type_ids), draw.randrange(programs)
        values = {"step_num": {"int": index % 5}, "unwanted": {"text": b"x"}}
        values = {key: value for key, value in values.items() if draw.random() < 0.3}
        if draw.random() < odd:
            type_id = 77  # not declared
        elif draw.random() < 0.9:
            values["hlo_op"] = {"text": b"op %d of %d" % (type_id, program)}
            values["hlo_module"] = {"text": b"module %d" % program}
            if draw.random() >= odd:
                values["program_id"] = {"uint": program}
        stats = [
            without_zeros({"metadata_id": first_stat_id + STATS.index(key)}) | values[key]
            for key in draw.sample(list(values), len(values))
        ]
        fields = {"metadata_id": type_id, "offset_ps": index, "duration_ps": draw.choice(durations)}
        events.append({**without_zeros(fields), "stats": stats})
    return space_of(events, type_ids, first_stat_id, draw.choice([HOST, HOST, "/device:GPU:0"]))


def without_zeros(fields):
    return {name: value for name, value in fields.items() if value}


@pytest.mark.parametrize("seed", range(16))
def test_columns_hold_what_each_event_says(seed, monkeypatch):
    monkeypatch.setattr(xplane, "_CHUNK", 700)
    space = random_space(random.Random(seed))
    plane, raw = PlaneReader(space.planes[0]), xplane.read(space)
    events = [schema.Event.FromString(data) for line in plane.plane.lines for data in line.events]
    assert [raw.names[code] for code in raw.name] == [
        f"op {event.metadata_id}" if event.metadata_id in plane.event_types else ""
        for event in events
    ]
    assert raw.track.tolist() == [0] * 2000 + [2] * 2000
    assert raw.start.tolist() == [event.offset_ps / 1e6 for event in events]
    assert raw.duration.tolist() == [event.duration_ps / 1e6 for event in events]
    stats = [plane.stats(event.stats) for event in events]
    for key in STATS[:-1]:
        found = raw.attributes[key]
        got = {row: found.values[code] for row, code in zip(found.rows, found.codes, strict=True)}
        assert got == {row: values[key] for row, values in enumerate(stats) if key in values}


def test_a_stat_with_no_id_is_not_taken_for_the_next_one(tmp_path):
    event = {"metadata_id": 1, "offset_ps": 1, "stats": [{"int": 9}, {"metadata_id": 4, "int": 2}]}
    (tmp_path / "t").write_bytes(space_of([event] * 2).SerializeToString())
    with pytest.raises(TraceError, match="damaged"):
        load(tmp_path / "t")
