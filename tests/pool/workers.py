"""Worker processes for the tests of a shared pool, and the parent's side of them."""

import contextlib
import signal

import torch
import torch.multiprocessing

PATIENCE = 120  # seconds; only a failing test waits this long


class Worker:
    """A process that runs `job(pool, parent, *arguments)`, with a pipe of its own: a kill can damage a queue."""

    def __init__(self, method, job, pool, *arguments):
        context = torch.multiprocessing.get_context(method)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_run, args=(job, pool, theirs, *arguments), daemon=True)
        self.process.start()
        theirs.close()

    def receive(self):
        assert self.pipe.poll(PATIENCE), "the worker sent nothing"
        return self.pipe.recv()

    def finish(self):
        self.process.join(PATIENCE)
        assert self.process.exitcode == 0

    def kill(self):
        self.process.kill()
        self.process.join(PATIENCE)
        assert self.process.exitcode == -signal.SIGKILL


def _run(job, *arguments):
    torch.set_num_threads(1)
    job(*arguments)


@contextlib.contextmanager
def workers(method):
    """Gives a function that starts a worker. None outlives the block."""
    started = []

    def start(job, pool, *arguments):
        started.append(Worker(method, job, pool, *arguments))
        return started[-1]

    try:
        yield start
    finally:
        for worker in started:
            worker.process.kill()
            worker.process.join(PATIENCE)
            worker.pipe.close()
