import io
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import worker_jobs as jobs

from mlckit.runtime import processes, wire, worker

pytestmark = pytest.mark.usefixtures("importable_jobs")


def wait_until_gone(pid):
    try:
        process = psutil.Process(pid)
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.time() < process.create_time() + 60, f"process {pid} lives on"
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass


def test_arrays_cross_unchanged():
    arrays = [np.arange(6, dtype="float16").reshape(2, 3).T, np.array(3), np.zeros((0, 2), bool)]
    (back,) = worker.stream(jobs.echo, 30, value={"arrays": arrays})
    for got, sent in zip(back["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)


@pytest.mark.parametrize("can_fork", [True, False])
def test_a_crash_keeps_earlier_values_and_spares_the_next_job(can_fork, monkeypatch):
    monkeypatch.setattr(worker, "CAN_FORK", can_fork)
    values = worker.stream(jobs.segfault, 30)
    assert next(values) == "before"
    with pytest.raises(worker.Crashed, match="SIGSEGV"):
        next(values)
    assert list(worker.stream(jobs.echo, 30, value=1)) == [1]


def test_a_hang_is_stopped_with_its_children():
    values = worker.stream(jobs.hang_with_child, 1)
    pids = next(values)
    with pytest.raises(worker.TimedOut):
        next(values)
    for pid in pids:
        wait_until_gone(pid)


def test_a_job_that_raises_gives_its_traceback():
    with pytest.raises(worker.JobFailed, match="unexpected keyword"):
        list(worker.stream(jobs.echo, 30, nonsense=1))


def test_jobs_share_a_process_only_inside_one_process_and_until_it_dies():
    def pid():
        (found,) = worker.stream(jobs.own_pid, 30)
        return found

    with worker.one_process():
        first, second = pid(), pid()
        with pytest.raises(worker.Crashed):
            list(worker.stream(jobs.segfault, 30))
        third = pid()
    assert first == second
    assert len({first, third, pid()}) == 3
    wait_until_gone(third)


def test_a_dead_server_is_replaced():
    list(worker.stream(jobs.echo, 30, value=1))
    processes._idle[False][-1].stop()
    assert list(worker.stream(jobs.echo, 30, value=2)) == [2]


def test_no_job_outlives_a_killed_notebook():
    code = (
        "import worker_jobs; from mlckit.runtime import worker\n"
        "for pids in worker.stream(worker_jobs.hang_with_child, 99): print(*pids, flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as notebook:
        pids = notebook.stdout.readline().split()
        os.kill(notebook.pid, signal.SIGKILL)
    assert len(pids) == 2
    for pid in pids:
        wait_until_gone(int(pid))


def test_objects_are_never_sent_or_rebuilt():
    with pytest.raises(TypeError):
        wire.send(io.BytesIO(), np.array([object()]))
    stream = io.BytesIO()
    wire.send(stream, {"__array__": "object", "shape": [1]})
    wire.send(stream, "123456")
    stream.seek(0)
    with pytest.raises(ValueError, match="OBJECT"):
        wire.receive(stream)
