"""Distributing a profile's missing chunks over local processes or a Slurm cluster, in stages."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cache
from itertools import batched, groupby
from typing import Any, NamedTuple

from tqdm.auto import tqdm
lazy import torch

from ..errors import LensError
from ..measurements.base import Measurement
from ..profile.schema import Profile
from ..studies.catalogue import list_measurements
from ..utils.paths import get_cache_directory

MAX_ARRAY_SIZE = 1000  # Slurm's default limit


class Task(NamedTuple):
    model: str
    key: str
    chunk: int


type Runner = Callable[[list[Task]], None]


def iterate_with_inputs(measurements: Iterable[Measurement]) -> Iterator[Measurement]:
    for measurement in measurements:
        yield from iterate_with_inputs(measurement.inputs)
        yield measurement


def _find_ready_tasks(measurement: Measurement, chunk: int) -> Iterator[Task]:
    """Yield the chunk's task if its inputs are complete, or else the ready tasks that it depends on."""
    missing_inputs = measurement.list_missing_inputs(chunk)
    if not missing_inputs:
        yield Task(measurement.model, measurement.key, chunk)
    for source, index in missing_inputs:
        yield from _find_ready_tasks(source, index)


def list_ready_tasks(measurements: Sequence[Measurement]) -> list[Task]:
    """Return the missing chunks that can run concurrently, by model. Timings run last, on an idle host."""
    for is_timing in (False, True):
        tasks = {
            task
            for measurement in measurements
            if measurement.is_timing == is_timing
            for chunk in measurement.list_missing_chunks()
            for task in _find_ready_tasks(measurement, chunk)
        }
        if tasks:
            return sorted(tasks)
    return []


def run_in_stages(measurements: Sequence[Measurement], runner: Runner) -> None:
    previous_tasks: list[Task] = []
    while tasks := list_ready_tasks(measurements):
        if tasks == previous_tasks:
            raise LensError(
                f"The workers wrote no chunks to {get_cache_directory()}. They must share that cache."
            )
        runner(previous_tasks := tasks)


@cache
def _load_measurements(profile_json: str) -> dict[str, Measurement]:
    return {
        measurement.key: measurement
        for measurement in iterate_with_inputs(list_measurements(Profile.model_validate_json(profile_json)))
    }


def compute_tasks(profile_json: str, tasks: Sequence[Task]) -> None:
    """Compute the chunks of `tasks`. This is the entry point of a worker."""
    for task in tasks:
        if task.key not in _load_measurements(profile_json):
            raise LensError(f"A model, data or plugin file of {task.key} changed during the run. Run again.")
        _load_measurements(profile_json)[task.key].compute_chunk(task.chunk)


def _assign_worker_gpu(gpu_queue: Any) -> None:
    if (gpu := gpu_queue.get()) is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    # Fewer threads would change the rounding. Passive waiting frees the cores of idle threads.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def _list_gpus(profile: Profile) -> list[str]:
    if profile.device_map or profile.device not in ("auto", "cuda"):
        return []
    indices = [str(index) for index in range(torch.cuda.device_count())]
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(indices)).split(",")[: len(indices)]


@contextmanager
def start_local_workers(profile: Profile, workers: int) -> Iterator[Runner]:
    """Start a process pool. Workers get GPUs round-robin, and keep their model loaded between chunks."""
    context, gpus = multiprocessing.get_context("spawn"), _list_gpus(profile)
    queue, profile_json = context.SimpleQueue(), profile.model_dump_json()
    for worker in range(workers):
        queue.put(gpus[worker % len(gpus)] if gpus else None)
    pool = ProcessPoolExecutor(workers, context, _assign_worker_gpu, (queue,))

    def runner(tasks: list[Task]) -> None:
        futures = [pool.submit(compute_tasks, profile_json, [task]) for task in tasks]
        for future in tqdm(as_completed(futures), desc="stage", total=len(tasks), unit="chunk"):
            future.result()

    try:
        yield runner
    except BrokenProcessPool as error:
        raise LensError(
            "A worker process terminated, possibly out of memory. Finished work is kept."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _batch_tasks(tasks: list[Task], size: int) -> list[tuple[Task, ...]]:
    size = max(size, -(-2 * len(tasks) // MAX_ARRAY_SIZE))
    by_model = groupby(tasks, key=lambda task: task.model)
    return [batch for _, group in by_model for batch in batched(group, size, strict=False)]


@contextmanager
def start_cluster_executor(profile: Profile, cluster: str = "slurm") -> Iterator[Runner]:
    """Yield a runner that submits one job array per stage. `cluster` is the name of a submitit backend."""
    try:
        import submitit
    except ImportError as error:
        raise LensError(
            'Slurm needs the extra `slurm`: run `pip install ".[slurm]"` in the project.'
        ) from error
    slurm, log_directory = profile.slurm, get_cache_directory() / "jobs"
    try:
        executor = submitit.AutoExecutor(log_directory, cluster=cluster)
    except RuntimeError as error:
        raise LensError(f"Slurm cannot be used here: {error}") from error
    parameters = {
        "name": "hallucination-lens",
        "timeout_min": slurm.minutes,
        "mem_gb": slurm.memory_gb,
        "cpus_per_task": slurm.cpus,
        "gpus_per_node": slurm.gpus,
        "slurm_partition": slurm.partition,
        "slurm_account": slurm.account,
        "slurm_qos": slurm.qos,
        "slurm_constraint": slurm.constraint,
        "slurm_additional_parameters": slurm.options,
        "slurm_array_parallelism": slurm.jobs_at_once,
    }
    executor.update_parameters(**{name: value for name, value in parameters.items() if value})

    def runner(tasks: list[Task]) -> None:
        batches = _batch_tasks(tasks, slurm.chunks_per_job)
        try:
            jobs = executor.map_array(compute_tasks, [profile.model_dump_json()] * len(batches), batches)
        except submitit.core.utils.FailedJobError as error:
            raise LensError(f"Slurm rejected the jobs: {str(error).strip()}") from error
        completed = submitit.helpers.as_completed(jobs, poll_frequency=2)
        progress = tqdm(completed, desc=f"array {jobs[0].job_id.split('_')[0]}", total=len(jobs), unit="job")
        if failed := [(job, exception) for job in progress if (exception := job.exception())]:
            job, exception = failed[0]
            cause = str(exception).split("\n-----")[1:2] or [str(exception)]
            raise LensError(
                f"{len(failed)} of {len(jobs)} jobs failed. Finished work is kept, and the next run resumes. "
                f"See {job.paths.stderr}. First error: {cause[0].strip().splitlines()[-1]}"
            )

    yield runner
