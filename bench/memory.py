"""The gateway's peak memory while a large body goes through a service."""

from contextlib import ExitStack
from functools import cache

import fumehood
from bench.harness import Comparison, in_new_process
from bench.servers import download, download_ms, upstream
from tests.support.memory import gateway_processes, megabytes


def peak(server):
    with fumehood.Sandbox(fumehood.Policy.from_dict(server.service_policy)) as box:
        download_ms(box.run(download(f"{server.url}/private/large")))
        return sum(megabytes(pid, "VmHWM") for pid in gateway_processes())


def comparisons(folder):
    with ExitStack() as stack:
        server = cache(lambda: stack.enter_context(upstream(folder)))

        # A new supervisor each time, whose high-water mark owes nothing to the round before.
        contenders = {"fumehood": lambda: in_new_process(peak, server())}
        title = "Peak memory, for 1 GiB through a service"
        yield Comparison(title, contenders, {None: 100}, rounds=3, unit="MB", warm_up=False)
