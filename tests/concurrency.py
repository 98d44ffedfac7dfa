"""Threads and processes whose failures and hangs fail the test."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tests import simulator

PATIENCE = 120  # seconds; only a hang takes this long
ROOT = Path(__file__).parents[1]
LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo")


def run_together(*jobs):
    """Runs each job on a thread of its own, and raises the first error."""
    errors = []

    def run(job):
        try:
            job()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(job,), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + PATIENCE
    for thread in threads:
        thread.join(deadline - time.monotonic())
    if errors:
        raise errors[0]
    assert not any(thread.is_alive() for thread in threads), "deadlock"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.001)


def threads_named(name):
    return [thread for thread in threading.enumerate() if thread.name == name]


@contextlib.contextmanager
def crowded():
    """Threads switch often, and large copies get helpers."""
    interval, threads = sys.getswitchinterval(), torch.get_num_threads()
    sys.setswitchinterval(1e-5)
    torch.set_num_threads(3)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        torch.set_num_threads(threads)


@contextlib.contextmanager
def only_rank(device, folder):
    """This process as a group of one."""
    with mock.patch.dict(os.environ, LOOPBACK):
        backend = "nccl" if device == "cuda" and not simulator.is_running() else "gloo"
        dist.init_process_group(backend, (folder / "store").as_uri(), None, 1, 0)
        try:
            yield
        finally:
            dist.destroy_process_group()


def python(*arguments):
    """The output of a Python process that sees this checkout, and must succeed."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT), str(ROOT / "kernels")]))
    environment = os.environ | LOOPBACK | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
