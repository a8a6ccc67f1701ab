import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fumehood
from fumehood import AsyncSandbox, Sandbox, SetupError


def test_many_threads_each_get_their_own_sandbox():
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(lambda n: fumehood.run(f"touch {n}; ls"), range(36)))
    assert [result.stdout for result in results] == [f"{n}\n" for n in range(36)]


def test_many_threads_share_one_sandbox():
    def work(n):
        box.write_file(f"f{n}", str(n))
        result = box.run(f"cat f{n} - | tee g{n}; exit {n}", input="!")
        return result.stdout, result.exit_code, box.read_file(f"g{n}").decode()

    with Sandbox() as box, ThreadPoolExecutor(16) as pool:
        assert list(pool.map(work, range(100))) == [(f"{n}!", n, f"{n}!") for n in range(100)]


def test_a_command_goes_on_when_the_thread_that_started_it_ends():
    made = []
    thread = threading.Thread(target=lambda: made.extend([box := Sandbox(), box.start("cat", stdin=True)]))
    thread.start()
    thread.join()
    box, process = made
    with box:
        with process.stdin:
            process.stdin.write(b"alive")
        assert process.wait().stdout == "alive"


def test_one_thread_streams_while_another_waits():
    with ThreadPoolExecutor() as pool, Sandbox() as box:
        process = box.start("cat", stdin=True, timeout=10)
        waiting, chunks = pool.submit(process.wait), process.stream()
        with process.stdin:
            for _ in range(20):
                process.stdin.write(b".")
                assert next(chunks) == ("stdout", b".")
        assert waiting.result().status == "exited"


def test_closing_wakes_every_waiting_thread():
    with ThreadPoolExecutor(8) as pool:
        with Sandbox() as box:
            waits = [pool.submit(box.start("sleep 60").wait) for _ in range(4) for _ in range(2)]
        assert {wait.result(30).status for wait in waits} == {"cancelled"}


def test_more_commands_than_threads_are_awaited_at_once():
    async def main():
        async with AsyncSandbox() as box:
            await box.run("mkfifo gate; mkdir in")
            # None ends until all have begun.
            jobs = [box.run(f"exec 3<>gate; : >in/{n}; read _ <&3; echo {n}", timeout=30) for n in range(64)]
            opener = "until [ $(ls in | wc -l) = 64 ]; do sleep 0.05; done; seq 64 >gate"
            return await asyncio.gather(*jobs, box.run(opener, timeout=30))

    assert [result.stdout for result in asyncio.run(main())[:64]] == [f"{n}\n" for n in range(64)]


@pytest.mark.parametrize("method", ["run", "start"])
def test_cancelling_a_task_kills_its_command_and_no_other(method):
    async def main():
        async with AsyncSandbox() as box, asyncio.timeout(10):
            other = await box.start("sleep 60")
            task = asyncio.create_task(getattr(box, method)("sleep 60"))
            await asyncio.sleep(0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            while not any(event.get("status") == "cancelled" for event in await box.events()):
                await asyncio.sleep(0.02)
            assert other.poll() is None
            assert (await other.cancel()).status == "cancelled"

    asyncio.run(main())


def test_one_task_streams_while_another_waits():
    async def main():
        async with AsyncSandbox() as box, asyncio.timeout(10):
            process = await box.start("cat", stdin=True)
            with pytest.raises(TimeoutError):
                await process.wait(0.01)
            waiting, chunks = asyncio.create_task(process.wait()), process.stream()
            with process.stdin:
                for _ in range(20):
                    asyncio.get_running_loop().call_later(0.005, process.stdin.write, b".")
                    assert await anext(chunks) == ("stdout", b".")
            assert (await waiting).stdout == "." * 20

    asyncio.run(main())


def test_cancelling_a_start_up_leaves_no_sandbox(eventually):
    async def use():
        async with AsyncSandbox() as box:
            await box.run("sleep 60")

    async def main():
        for delay in (0, 0.001, 0.003, 0.01, 0.3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(use(), delay)

    asyncio.run(main())
    eventually(lambda: {row["status"] for row in fumehood.Store().list()} == {"finished"})


def test_an_async_sandbox_says_how_to_start_it():
    with pytest.raises(SetupError) as caught:
        asyncio.run(AsyncSandbox().run("true"))
    assert "async with" in caught.value.remedy
