"""Under ncu, two processes on one GPU take 16 s for a large collective, and keep every other ncu waiting."""


def test_a_slow_collective_gets_a_range_that_holds_it_alone(bench):
    job = [*bench.builtin_job, "--elements", 8 << 20]
    result = bench.profile("--select", "op=reduce_scatter,skip=2", job=job, timeout=120)
    (range_,) = result["ranges"]
    assert (range_["size"], range_["calls"], range_["launches"]) == (64 << 20, 1, 1)
    # The ranks take turns on the GPU, so the kernel mostly waits. No note may say that the range holds other work.
    assert range_["notes"] == ["derived metrics that busy-waiting would inflate are left out"]
    assert result["warnings"] == []
