import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

import dibs
from dibs import AsyncClient, AsyncJob, Client, Job
from tests.support.live_site import gate, kill


def test_the_first_call_starts_a_server_and_later_ones_do_not(cold):
    with Client() as client:
        job = client.submit(["echo", Path("a b"), 3], mem="64MiB", time=timedelta(hours=2))
        assert (job.wait().state, job.exit_code, job.logs()) == ("succeeded", 0, "a b 3\n")
        assert job.info["time_s"] == 7200
        cold.dibs("server", "stop")
        with pytest.raises(dibs.UnreachableError):
            client.jobs()


def test_errors_are_typed(shared):
    client = shared.client
    with pytest.raises(dibs.InvalidError, match="did you mean 'retries'"):
        client.submit(["true"], retrys=1)
    with pytest.raises(dibs.InvalidError, match="only a shell understands"):
        client.submit("echo a > b")
    with pytest.raises(dibs.InvalidError, match="NUL"):
        client.submit(["echo", "a\0e9"])
    with pytest.raises(dibs.NotFoundError):
        client.job(999999)
    with pytest.raises(dibs.WaitTimeoutError):
        client.submit("sleep 300").wait(0.1)
    assert all(issubclass(getattr(dibs, n), dibs.DibsError) for n in dibs.__all__ if n.endswith("Error"))


def test_one_client_serves_many_threads(shared):
    with ThreadPoolExecutor(16) as pool:
        logs = pool.map(lambda n: shared.client.submit(["echo", n]).wait().logs(), range(64))
    assert list(map(int, logs)) == list(range(64))


def test_the_async_client_mirrors_the_other():
    def surface(kind):
        members = inspect.getmembers(kind, inspect.isfunction)
        return {
            name: str(inspect.signature(f)).replace("Async", "").replace(".aio.", ".sync.")
            for name, f in members
            if not name.startswith("_") or (name == "__init__" and kind in (Client, AsyncClient))
        }

    assert surface(AsyncClient) == surface(Client) and surface(AsyncJob) == surface(Job)
    assert surface(dibs.AsyncLease) == surface(dibs.Lease)


def test_the_async_client_starts_a_site_and_runs_jobs_side_by_side(cold):
    async def main():
        async with AsyncClient() as client:
            jobs = await asyncio.gather(*(client.submit(["echo", n]) for n in range(150)))
            await asyncio.gather(*(job.wait() for job in jobs))
            assert [await job.logs() for job in jobs] == [f"{n}\n" for n in range(150)]
            held = await client.submit("false", array=range(2), hold=True)
            with pytest.raises(dibs.WaitTimeoutError):
                await held.wait("100ms")
            assert (await held.why())["reasons"] == ["It is held."]
            await (await held.update(priority=2)).unhold()
            await client.wait([held])
            await (await held.retry(cpu=0.5)).wait()
            assert [task.info["attempts"][0]["number"] for task in await held.tasks()] == [2, 2]
            assert [job.id for job in await client.jobs(state="failed")] == [held.id]
            with pytest.raises(dibs.NotFoundError):
                await client.job("999")

    asyncio.run(main())


def test_an_async_stream_carries_on_across_a_restart(site):
    async def main():
        async with AsyncClient() as client:
            job = await client.submit(f"echo one; {gate('go')}; echo two", shell=True)
            stream = job.stream()
            assert await anext(stream) == b"one\n"
            kill(site.server_pid)
            Path("go").touch()
            site.dibs("ls")
            assert [block async for block in stream] == [b"two\n"]

    asyncio.run(main())
