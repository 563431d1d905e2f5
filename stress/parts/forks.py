"""Children forked while other threads compile and run. Both sides must go on being right."""

import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import demitasse as dm
from stress import forking, workload
from tests.ops.records import pick

FORKS = 12


def trial(rng, log):
    dm.set_num_threads(3)
    jobs, done = workload.jobs(rng), threading.Event()

    def busy(step):
        while not done.is_set():
            for job in jobs[::step]:
                job()

    def child():
        job()
        forking.start(job)()

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as threads:
        os.environ["DEMITASSE_CACHE_DIR"] = folder
        others = [threads.submit(busy, step) for step in (1, -1)]
        try:
            for _ in range(FORKS):
                time.sleep(rng.uniform(0, 0.05))
                job = pick(rng, jobs)
                log.doing(f"a child that runs {job.__qualname__}")
                forking.start(child)()
                log.count("forks", 2)
        finally:
            done.set()
        for other in others:
            other.result()
