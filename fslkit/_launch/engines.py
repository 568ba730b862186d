"""Engines: where the clients of a simulation run. Workers speak gRPC to it."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager, suppress

from fslkit._launch.worker import Worker, check_rebuildable, pack_job
from fslkit._support.messages import require
from fslkit._support.ray_guard import connected_to_ray
from fslkit.settings import Settings
from fslkit.split.plan import Plan, thread_count
from fslkit.split.simulation.hosts import Engine, Threads
from fslkit.split.simulation.simulation import Simulation
from fslkit.split.simulation.stacks import Stacks
from fslkit.split.transport.security import Credentials
from fslkit.split.transport.workers import MAX_WORKERS, Workers
from fslkit.split.wire.protocol import Job


def check_engine(settings: Settings) -> None:
    if settings.ray_address and settings.engine != "ray":
        raise ValueError("Setting ray_address needs engine=ray.")
    if settings.engine == "ray":
        require("ray", "ray")
    if settings.engine != "threads":
        check_rebuildable(settings)


@contextmanager
def engine_for(simulation: Simulation) -> Iterator[Engine]:
    """It hosts the simulation's clients until the block ends."""
    plan, stacker = simulation.plan, simulation.stacker
    if plan.settings.engine == "threads":
        with closing(Stacks(plan, stacker) if stacker else Threads(plan)) as threads:
            yield threads
    else:
        hosting = {"processes": _in_processes, "ray": _on_ray}[plan.settings.engine]
        with closing(Workers()) as workers, hosting(plan, workers):
            # A first job has each build its model, which `train_seconds` should not count.
            wait([workers.submit(Job(client=number)) for number in range(workers.count)])
            yield workers


@contextmanager
def _in_processes(plan: Plan, hub: Workers) -> Iterator[None]:
    """New interpreters which, unlike multiprocessing's, never rerun the caller's script."""
    job = pack_job(plan, hub.start(), hub.token, tls=False)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    hub.count = min(thread_count(plan.settings), len(plan.clients))

    def attend(process: subprocess.Popen[bytes], number: int) -> None:
        assert process.stdin is not None
        with suppress(OSError, ValueError):  # it died, or the run ended, before it read the job
            process.stdin.write(json.dumps([number, len(job)]).encode() + b"\n" + job)
            process.stdin.flush()
        process.wait()
        hub.fail(number, RuntimeError("its worker process died. Check the free memory."))

    with ExitStack() as stack:
        for number in range(hub.count):
            command = [sys.executable, "-m", "fslkit._launch.worker"]
            process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE)
            thread = threading.Thread(target=attend, args=(process, number))
            thread.start()
            stack.callback(_end, process, thread)
        yield


def _end(process: subprocess.Popen[bytes], thread: threading.Thread) -> None:
    process.kill()
    thread.join()
    with suppress(OSError), process:  # closes its pipes, and waits for it
        pass


@contextmanager
def _on_ray(plan: Plan, hub: Workers) -> Iterator[None]:
    settings = plan.settings
    with connected_to_ray(settings.ray_address, thread_count(settings)) as (ray, is_private):
        if is_private:
            job = pack_job(plan, hub.start(), hub.token, tls=False)
        else:  # other nodes must reach the server, so it is no longer on loopback
            tls = Credentials()
            hub.token = tls.token
            job = pack_job(plan, hub.start(ray.util.get_node_ip_address(), 0, tls), hub.token, True)
        # All workers must run at once. On a full cluster, one that reserves nothing still can.
        free = int(ray.available_resources().get("CPU", 0))
        hub.count = min(max(free, 1), len(plan.clients), MAX_WORKERS)
        kind = ray.remote(num_cpus=min(free, 1), scheduling_strategy="SPREAD")(Worker)
        workers, stored = [kind.remote() for _ in range(hub.count)], ray.put(job)
        started = [worker.started.remote() for worker in workers]
        running = {worker.run.remote(stored, n): n for n, worker in enumerate(workers)}
        ended = threading.Event()

        def attend() -> None:
            try:
                ray.get(started, timeout=settings.join_timeout)
                while running and not ended.is_set():
                    for call in ray.wait(list(running), timeout=0.2)[0]:
                        ray.get(call)
                        hub.fail(running.pop(call), RuntimeError("its worker lost the simulation."))
            except ray.exceptions.RayError as error:
                for number in running.values():
                    hub.fail(number, RuntimeError(f"Ray could not run its worker: {error}"))

        thread = threading.Thread(target=attend)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            for worker in workers:
                ray.kill(worker)
            thread.join()
