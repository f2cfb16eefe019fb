"""Where trials run: in threads here, or on a Ray cluster. Both give each result as soon as it is ready."""

import logging
import os
import queue
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from urllib.parse import urlsplit

from nlt_dspy.concurrency import in_thread
from nlt_dspy.errors import NltError
from nlt_dspy.extras import require
from nlt_dspy.lab.spending.journal import Journal
from nlt_dspy.lab.sweep.trial import Finished, Trial, carry_out
from nlt_dspy.telemetry import NO_TELEMETRY

Results = Iterator[tuple[Trial, Finished]]


def locally(trials: Sequence[Trial], workers: int, journal: Journal) -> Results:
    """Threads, because trials mostly wait, and so that an in-process model is loaded once."""
    waiting, done = iter(list(trials)), queue.SimpleQueue[tuple[Trial, Finished]]()

    def work() -> None:
        for trial in waiting:
            try:
                done.put((trial, carry_out(trial, journal)))
            except BaseException as error:  # A thread that died would leave the driver waiting for good.
                done.put((trial, Finished(error=repr(error))))

    for _ in range(min(workers, len(trials))):
        in_thread(work)
    try:
        for _ in trials:
            yield done.get()
    finally:
        list(waiting)  # After an interrupt, no further trial starts.


def on_ray(trials: Sequence[Trial], address: str) -> Results:
    """Ray runs a trial again elsewhere if its node dies."""
    require("ray")
    with redirect_stdout(sys.stderr):  # Ray prints its news, such as a node's death, among the results.
        yield from _on_ray(trials, address)


def _on_ray(trials: Sequence[Trial], address: str) -> Results:
    import ray

    environment = {name: os.environ[name] for name in NO_TELEMETRY if name in os.environ}
    try:
        _knock(address)
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, runtime_env={"env_vars": environment})
    except (OSError, ValueError, RuntimeError) as error:
        raise NltError(f"No Ray cluster answers at {address} ({str(error)[:200]}). Check `ray status`.") from None
    try:
        remote = ray.remote(num_cpus=1, max_retries=3)(carry_out)
        running = {remote.remote(trial): trial for trial in trials}
        while running:
            ready = ray.wait(list(running))[0][0]
            try:
                result = ray.get(ready)
            except ray.exceptions.RayError as error:
                result = Finished(error=f"Ray: {str(error).strip().splitlines()[-1]}")
            yield running.pop(ready), result
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Ray would wait minutes for a head that is not there."""
    where = urlsplit(address if "://" in address else f"//{address}")
    if where.port:
        socket.create_connection((where.hostname, where.port), timeout=10).close()
