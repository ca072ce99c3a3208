import benchlib


def test_a_ratio_is_taken_round_by_round():
    ratio = benchlib.Timing([2, 40, 300, 8, 10]) / benchlib.Timing([1, 10, 100, 8, 2])
    assert ratio == benchlib.Ratio(median=3, low=2, high=4)


def test_every_round_runs_every_variant_in_a_changing_order():
    log = []
    variants = {name: lambda name=name: log.append(name) for name in "abc"}
    timings = benchlib.interleave(variants, rounds=8, warmup=0)
    rounds = ["".join(log[i : i + 3]) for i in range(0, len(log), 3)]
    assert [sorted(order) for order in rounds] == [list("abc")] * 8
    assert len(set(rounds)) > 1
    assert [len(timing.seconds) for timing in timings.values()] == [8] * 3
