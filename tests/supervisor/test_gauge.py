"""The gauge, with a source whose figure the test sets."""

import pytest

from fumehood.supervisor.polling import gauge as gauges
from fumehood.supervisor.polling.gauge import Gauge, Meter, Unseen


class GaugeSource:
    level, reads, is_broken = 0, 0, False

    def read(self):
        self.reads += 1
        if self.is_broken:
            raise OSError("broken")
        return self.level

    def close(self):
        pass


class Counting(Meter):
    checks = 0

    def check(self):
        self.checks += 1
        self.due_exposure = self.exposure() + 1000
        yield


@pytest.fixture
def watch(monkeypatch):
    """`watch(headrooms)` gives a source, and a busy sandbox's meter for each."""
    monkeypatch.setattr(gauges, "ROUTINE_SECONDS", 3600)
    source, gauge, meters = GaugeSource(), Gauge(), []
    gauge.join(lambda: source)

    def start(headrooms):
        meters.extend(Counting(gauge, None, headroom) for headroom in headrooms)
        for meter in meters:
            gauge.occupy(meter)
        return source, meters

    yield start
    thread = gauge.thread
    for meter in meters:
        gauge.forget(meter)
    thread.join()


def test_of_a_thousand_sandboxes_only_one_that_may_be_past_its_limit_is_measured(watch, eventually):
    source, (tight, *roomy) = watch([100, *[1 << 30] * 999])
    source.level = 100
    eventually(lambda: tight.checks)
    reads = source.reads
    eventually(lambda: source.reads > reads + 3)
    assert (tight.checks, sum(meter.checks for meter in roomy)) == (1, 0)


def test_growth_while_a_sandbox_has_no_process_is_not_its_own(watch):
    source, (meter,) = watch([100])
    meter.gauge.vacate(meter)
    source.level = 5000
    meter.gauge.occupy(meter)
    assert (meter.exposure(), meter.may_be_over_limit()) == (0, False)


def test_a_gauge_that_cannot_be_read_is_taken_to_rise(watch, eventually):
    source, (meter,) = watch([1 << 20])
    source.is_broken = True
    eventually(lambda: meter.checks)


def test_only_growth_that_nothing_explains_is_unseen_and_no_more_than_fits():
    unseen = Unseen(1000)
    assert unseen.estimate(1500, seen=100, most=0) == 0
    assert unseen.estimate(1800, seen=200, most=float("inf")) == 200
    assert unseen.estimate(9000, seen=200, most=300) == 300
    assert unseen.estimate(500, seen=200, most=300) == 0
