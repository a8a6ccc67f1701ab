"""The gateway's peak memory while a large body goes through a service."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache

import fumehood
from bench.harness import Comparison
from bench.servers import download, download_ms, upstream
from tests.support.memory import gateway_processes, megabytes


def peak(server):
    with fumehood.Sandbox(fumehood.Policy.from_dict(server.service_policy)) as box:
        download_ms(box.run(download(f"{server.url}/private/large")))
        return sum(megabytes(pid, "VmHWM") for pid in gateway_processes())


def comparisons(folder):
    with ExitStack() as stack:
        server = cache(lambda: stack.enter_context(upstream(folder)))

        def in_new_process():
            """Which has a supervisor of its own, whose high-water mark owes nothing to other groups."""
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                return pool.submit(peak, server()).result()

        title = "Peak memory of supervisor and front, for 1 GiB through a service"
        yield Comparison(title, {"fumehood": in_new_process}, None, rounds=3, target=100, unit="MB")
