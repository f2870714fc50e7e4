import os
import subprocess
import sys
from contextlib import contextmanager

import pytest


@contextmanager
def cluster(folder, *worker_environments):
    """`dask scheduler` and a `dask worker` for each environment, on the loopback interface."""
    distributed = pytest.importorskip("distributed")
    dask, file, processes = [sys.executable, "-m", "dask"], folder / "scheduler.json", []
    common = [
        "--scheduler-file",
        str(file),
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]

    def start(command, environment):
        environment = os.environ | {"NUMBA_NUM_THREADS": "1"} | environment
        processes.append(subprocess.Popen([*dask, *command, *common], env=environment, stderr=subprocess.DEVNULL))

    try:
        start(["scheduler", "--port", "0"], {})
        for environment in worker_environments:
            start(["worker", "--nthreads", "1", "--no-nanny", "--local-directory", str(folder)], environment)
        with distributed.Client(scheduler_file=str(file), set_as_default=False) as client:
            client.wait_for_workers(len(worker_environments), timeout=120)
            yield client, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()
