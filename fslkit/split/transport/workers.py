"""Between a simulation and its worker processes: a gRPC stream for each, of jobs and results."""

import builtins
import secrets
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import grpc

from fslkit.split.transport.connection import Connection
from fslkit.split.transport.hub import SERVICE, Listener, add_handler
from fslkit.split.transport.serialization import deserialized, serialized
from fslkit.split.wire.protocol import Job, Result

MAX_WORKERS = 1024
TRUSTED = 2**30  # bytes of structure in a state: both ends are the caller's own


class Workers(Listener):
    """An engine. Set `count` before the first job: worker n hosts every n-th client."""

    def __init__(self) -> None:
        super().__init__(MAX_WORKERS, secrets.token_hex(16))
        self.count, self.lock = 1, threading.Lock()
        self.failures: dict[int, BaseException] = {}
        self.jobs: dict[int, tuple[SimpleQueue[bytes | None], deque[Future[Result]]]] = {}
        add_handler(self.server, "Carry", grpc.stream_stream_rpc_method_handler(self._carry))

    def submit(self, job: Job) -> Future[Result]:
        (unsent, awaited), result = self._of(job.client % self.count), Future[Result]()
        with self.lock:
            if failure := self.failures.get(job.client % self.count):
                result.set_exception(failure)
            else:
                awaited.append(result)
        unsent.put(serialized(job))
        return result

    def wait_for(self, result: Future[Result], seconds: float) -> None:
        wait([result], seconds)

    def fail(self, worker: int, error: BaseException) -> None:
        """The worker is gone, and all of its clients with it."""
        with self.lock:
            awaited = self._of(worker)[1]
            self.failures[worker] = error
            while awaited:
                awaited.popleft().set_exception(error)

    def _of(self, worker: int) -> tuple[SimpleQueue[bytes | None], deque[Future[Result]]]:
        return self.jobs.setdefault(worker, (SimpleQueue(), deque()))

    def _carry(self, results: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        unsent, awaited = self._of(int(dict(context.invocation_metadata())["worker"]))

        def read() -> None:
            with suppress(grpc.RpcError):  # the engine tells why its worker has gone
                for raw in results:
                    result = deserialized(Result, raw, TRUSTED)
                    with self.lock:
                        if awaited:
                            _settle(awaited.popleft(), result)
            unsent.put(None)

        if context.add_callback(lambda: unsent.put(None)):
            self.pool.submit(read)
            yield from iter(unsent.get, None)


def _settle(future: Future[Result], result: Result) -> None:
    if (failure := result.failure) is None:
        return future.set_result(result)
    try:
        error = getattr(builtins, failure["type"])(failure["message"])
    except (AttributeError, TypeError):
        error = RuntimeError(f"{failure['type']}: {failure['message']}")
    error.add_note(f"In its worker:\n{failure['story']}")
    future.set_exception(error)


def work(connection: Connection, worker: int, run: Callable[[Job], Result]) -> None:
    """Do this worker's jobs until the simulation hangs up."""
    results: SimpleQueue[bytes | None] = SimpleQueue()
    call: Any = connection.channel.stream_stream(f"/{SERVICE}/Carry")
    metadata = [("token", connection.token), ("worker", str(worker))]
    with suppress(grpc.RpcError):
        for raw in call(iter(results.get, None), metadata=metadata):
            results.put(_result_of(run, raw))
    results.put(None)


def _result_of(run: Callable[[Job], Result], raw: bytes) -> bytes:
    """An error is the result of its own job, so that no other client is blamed for it."""
    try:
        return serialized(run(deserialized(Job, raw, TRUSTED)))
    except Exception as error:
        failure = {"type": type(error).__name__, "message": str(error)}
        return serialized(Result(failure=failure | {"story": traceback.format_exc()}))
