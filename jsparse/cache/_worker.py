"""The thread that runs a cache's calls, in order."""

import atexit
import logging
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import jax

from jsparse._native.backends import current_backend, use_library

T = TypeVar("T")

_running: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class Worker:
    """Blocking calls run here too, so that Ctrl-C cannot stop one half way.

    A `ThreadPoolExecutor` would not do: it takes locks that a finalizer must not, and it accepts
    no work once the program starts to exit, which is when the last deltas have to be sent.
    """

    def __init__(self, last_job: Callable[[], None]) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # A `with jax.enable_x64()` block reaches only its own thread.
        arguments = last_job, jax.dtypes.canonicalize_dtype(float).itemsize == 8
        self._thread = threading.Thread(None, self._run, "jsparse.cache", arguments, daemon=True)
        self._thread.start()
        _running.add(self)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        if not self._thread.is_alive():
            raise RuntimeError(
                "EmbeddingCache: this cache belongs to another process, or has been shut down. "
                "Make one in each process."
            )
        future: Future[T] = Future()
        self._jobs.put((future, current_backend(), function, arguments))
        return future

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        if threading.current_thread() is self._thread:
            raise RuntimeError(
                "EmbeddingCache: a future's callback would wait for itself in a blocking call. Use "
                "the method whose name ends in _async."
            )
        return self.submit(function, *arguments).result()

    def stop(self) -> None:
        """Ends the thread, after the jobs so far and the last job. It is safe in a finalizer."""
        self._jobs.put(None)

    def _run(self, last_job: Callable[[], None], x64: bool) -> None:
        with jax.enable_x64(x64):
            while job := self._jobs.get():
                _complete(*job)
                del job  # its arrays should not outlive it
            try:
                last_job()
            except Exception as error:
                logging.getLogger("jsparse").error(
                    "An EmbeddingCache was discarded with deltas that are now lost: %s", error
                )


def _complete(future: Future, backend: Any, function: Callable[..., Any], arguments: Any) -> None:
    if future.set_running_or_notify_cancel():
        try:
            with use_library(backend):
                result = function(*arguments)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


# Registered after JAX's own handler, so it runs while JAX still works.
@atexit.register
def _stop_all() -> None:
    for worker in list(_running):
        worker.stop()
        worker._thread.join()
