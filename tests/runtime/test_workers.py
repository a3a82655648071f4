import math
import os
import threading

import pytest

from moeconv.runtime import workers
from moeconv.runtime.workers import Unit, cpu_quota, run_on_threads, worker_count


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu.max": "250000 100000"}, 2.5),
        ({"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_a_containers_limit_is_read_from_either_kind_of_control_group(tmp_path, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": "0::/pod/box\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(
    ("affinity", "quota", "count"), [(3, math.inf, 3), (64, 2.5, 3), (64, math.inf, 16)]
)
def test_the_default_is_the_tightest_limit(monkeypatch, affinity, quota, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(affinity)))
    monkeypatch.setattr(workers, "cpu_quota", lambda: quota)
    assert worker_count() == count


def test_one_units_error_stops_the_others():
    started, steps = threading.Event(), []

    def long(advance):
        started.set()
        while len(steps) < 10_000:
            steps.append(advance(1))
            threading.Event().wait(0.001)

    def failing(advance):
        started.wait()
        raise ValueError("planted")

    with pytest.raises(ValueError, match="planted"):
        run_on_threads("", [Unit(long, 1), Unit(failing, 1)], 2)
    assert len(steps) < 10_000
