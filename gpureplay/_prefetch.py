"""Samples on a thread, ahead of the learner, and carries the batches to its device."""

import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from ._batch import Batch
from ._store import Store

MOST_PREFETCH = 1024
# The collector can drop an iterator in a thread that holds the buffer's lock, which the worker may be waiting for.
DROP_WAIT_SECONDS = 5.0

InFlight = tuple[Batch, torch.cuda.Event | None]  # the batch is ready when the event has passed


class _Permit(NamedTuple):
    """The learner's request for one batch."""

    tensors: dict[str, Tensor]  # These are copies of the options that are on a GPU, which the learner may change.
    after: dict[torch.device, torch.cuda.Event]  # These are where the learner's streams stood, if the read must wait.


class _Transfer:
    """Takes batches from the buffer's device to the learner's, on a side stream of each GPU involved."""

    def __init__(self, sample: functools.partial[Batch], source: torch.device, destination: torch.device) -> None:
        self._sample, self._destination = sample, destination
        self._uploads = source.type == "cpu" and destination.type == "cuda"
        self._refilled: Batch | None = None
        gpus = {device for device in (source, destination) if device.type == "cuda"}
        self._streams = {device: torch.cuda.Stream(device) for device in gpus}  # type: ignore[no-untyped-call]

    def ask(self) -> _Permit:
        """On the learner's thread and stream.

        A read waits for the buffer's last call. It waits for the learner's other work too only if it may depend on that
        work, through a tensor among the options or the functions of `hindsight`.
        """
        options = self._sample.keywords
        given = {name: x for name, x in options.items() if isinstance(x, Tensor) and x.device in self._streams}
        tensors = {name: tensor.detach().clone() for name, tensor in given.items()}
        for tensor in tensors.values():
            tensor.record_stream(self._streams[tensor.device])
        devices = {tensor.device for tensor in tensors.values()}
        if options.get("hindsight") is not None:
            devices = {*self._streams}
        return _Permit(tensors, {device: torch.cuda.current_stream(device).record_event() for device in devices})

    def send(self, permit: _Permit) -> InFlight:
        """On the worker's thread."""
        destination = self._destination
        with contextlib.ExitStack() as stack:
            for device, stream in self._streams.items():
                stack.enter_context(torch.cuda.device(device))
                stack.enter_context(torch.cuda.stream(stream))
                if device in permit.after:
                    stream.wait_event(permit.after[device])
            if self._uploads:
                # Pinning copies, and torch keeps a pinned block from reuse until the upload from it has run.
                self._refilled = self._sample(out=self._refilled, **permit.tensors)
                batch = self._refilled._map(lambda tensor: tensor.pin_memory().to(destination, non_blocking=True))
            else:
                batch = self._sample(**permit.tensors).to(destination)
        return batch, self._streams[destination].record_event() if destination.type == "cuda" else None

    def receive(self, batch: Batch, ready: torch.cuda.Event | None) -> Batch:
        """On the learner's thread and stream."""
        if ready is not None:
            stream = torch.cuda.current_stream(self._destination)
            stream.wait_event(ready)
            # The memory is the side stream's, which would reuse it as soon as the learner let go.
            batch._map(lambda tensor: tensor.record_stream(stream))
        return batch


class _Worker:
    """Sends a batch for each permit, until it is stopped or fails. Its last result is an exception."""

    def __init__(self, transfer: _Transfer, ahead: int) -> None:
        self.transfer = transfer
        # Unlike other queues and events, a SimpleQueue is safe to use from a finalizer.
        self.permits: queue.SimpleQueue[_Permit | None] = queue.SimpleQueue()
        self.results: queue.SimpleQueue[InFlight | BaseException] = queue.SimpleQueue()
        self.stopped = False
        self.thread = threading.Thread(target=self._run, name="gpureplay-prefetch", daemon=True)
        for permit in [transfer.ask()] * ahead:
            self.permits.put(permit)

    def _run(self) -> None:
        try:
            while (permit := self.permits.get()) is not None and not self.stopped:
                self.results.put(self.transfer.send(permit))
            self.results.put(StopIteration())
        except BaseException as error:
            self.results.put(error)

    def stop(self, timeout: float | None = None) -> None:
        self.stopped = True
        self.permits.put(None)
        if self.thread.is_alive() and self.thread is not threading.current_thread():
            self.thread.join(timeout)


class Batches(Iterator[Batch]):
    """What `batches` returns. The thread starts at the first `next`, and again at the `next` after an error."""

    def __init__(
        self, sample: functools.partial[Batch], store: Store, destination: torch.device, prefetch: int
    ) -> None:
        self._store, self._route, self._prefetch = store, (sample, store.device, destination), prefetch
        self._sign_off = weakref.finalize(self, store.prefetchers.discard, id(self))
        store.prefetchers.add(id(self))
        self._worker: _Worker | None = None
        self._closed = False
        self._turn = threading.Lock()  # of consumers
        self._starting = threading.RLock()  # so that `close` misses no thread

    def __next__(self) -> Batch:
        self._store.refuse_nesting()
        with self._turn:
            if (ring := self._store.ring) is not None and ring.table.streams.was_captured:
                return self._sample_now()
            worker = self._running_worker()
            worker.permits.put(worker.transfer.ask())  # first, so that Ctrl-C cannot lose a permit
            result = worker.results.get()
            if isinstance(result, BaseException):
                worker.stop()
                raise result
        return worker.transfer.receive(*result)

    def _sample_now(self) -> Batch:
        """Nothing orders a graph's replays with another thread's reads, so a captured buffer is not read ahead."""
        with self._starting:
            if self._closed:
                raise StopIteration
            self._retire()
        sample, _, destination = self._route
        return sample().to(destination)

    def _running_worker(self) -> _Worker:
        with self._starting:
            if self._closed:
                raise StopIteration
            worker = self._worker
            if worker is None or (not worker.thread.is_alive() and worker.results.empty()):
                self._retire()
                worker = _Worker(_Transfer(*self._route), self._prefetch)
                # It runs at exit too: a thread that is inside torch when Python ends aborts the process.
                self._worker, self._on_drop = worker, weakref.finalize(self, worker.stop, DROP_WAIT_SECONDS)
                worker.thread.start()
            return worker

    def _retire(self) -> None:
        if self._worker is not None:
            self._worker.stop()
            self._on_drop.detach()
            self._worker = None

    def close(self) -> None:
        """End the thread and drop the batches that were read ahead. Iteration then stops."""
        with self._starting:
            self._closed = True
            self._retire()
            self._sign_off()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
