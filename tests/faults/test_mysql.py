"""With an overloaded, interrupted or unresponsive MySQL, a read returns the correct value or an error."""

import asyncio
import json
from functools import partial

import pytest
from aiohttp.test_utils import RawTestServer
from aiohttp.test_utils import TestClient as HttpClient
from msgspec.structs import replace

from origin.cache.guarded_database import QUERIES, GuardedDatabase
from origin.web.handler import RequestHandler
from shelfedge.common.errors import UnavailableError
from tests.harness.readers import ReadPathFixture
from tests.harness.waiting import wait_until_async

APP_QUERY = b"FROM tb_app"


@pytest.fixture
async def read_path(mysql_settings, redis_settings):
    async with ReadPathFixture(mysql_settings, redis_settings) as read_path:
        await read_path.add_apps(range(1000, 1500))
        yield read_path


def open_proxied_reader(proxy, read_path, **overrides):
    return read_path.open_reader(
        mysql=replace(read_path.settings.mysql, host=proxy.host, port=proxy.port, **overrides)
    )


async def search_app_name(read_path, reader, app_id):
    """Searches are not batched, so each takes a connection."""
    entry, _ = await read_path.read(reader, f"/v1/search?q=App+{app_id}")
    return json.loads(entry.body)["apps"][0]["appName"]


async def find_blocked_threads(read_path):
    rows = await read_path.run_sql(
        "SELECT id FROM information_schema.processlist"
        " WHERE db = DATABASE() AND state LIKE '%metadata lock' AND info LIKE '%tb_search_document%'"
    )
    return [thread for (thread,) in rows]


@pytest.mark.parametrize("redis_settings", ["single", "sentinel", "cluster"], indirect=True)
async def test_500_cold_reads_of_which_half_are_cancelled_each_get_their_own_app(read_path):
    reader = await read_path.open_reader(mysql=replace(read_path.settings.mysql, pool_size=2))
    read_functions, initial_count = (
        [read_path.read_app_name, read_path.read_app_name, partial(search_app_name, read_path)],
        QUERIES["catalogue"].get_total(),
    )
    reads = {
        app_id: asyncio.create_task(read_functions[app_id % 3](reader, app_id))
        for app_id in range(1000, 1500)
    }
    while QUERIES["catalogue"].get_total() == initial_count:
        await asyncio.sleep(0)

    for app_id in range(1000, 1500, 2):
        reads.pop(app_id).cancel()

    assert await asyncio.gather(*reads.values()) == [f"App {app_id}" for app_id in reads]


async def test_only_the_log_names_mysql_in_an_outage(read_path, proxy, caplog):
    handler = RequestHandler(read_path.settings, await open_proxied_reader(proxy, read_path))
    proxy.disconnect_clients()
    async with HttpClient(RawTestServer(handler)) as client:
        for path in ("/v1/apps/1000", "/apps/1000", "/v1/search?q=App"):
            caplog.clear()
            response = await client.get(path)
            body = await response.text()
            assert (response.status, "The store is temporarily unavailable." in body) == (503, True)
            assert "MySQL" not in body
            assert "MySQL" in caplog.text


async def test_a_stampede_on_one_cold_key_causes_one_query_per_worker(read_path, proxy):
    readers, initial_count = (
        [await open_proxied_reader(proxy, read_path) for _ in range(2)],
        QUERIES["catalogue"].get_total(),
    )
    proxy.delay_responses(APP_QUERY)
    first_reads = [asyncio.create_task(read_path.read_app_name(reader, 1000)) for reader in readers * 100]
    await wait_until_async(lambda: QUERIES["catalogue"].get_total() == initial_count + 2)
    later_reads = [asyncio.create_task(read_path.read_app_name(reader, 1000)) for reader in readers * 100]
    await asyncio.sleep(0)
    first_reads.pop(0).cancel()
    proxy.resume_forwarding()

    assert set(await asyncio.gather(*first_reads, *later_reads)) == {"App 1000"}
    assert QUERIES["catalogue"].get_total() == initial_count + 2


@pytest.mark.parametrize(("kill", "expected_successes"), [("KILL QUERY", 8), ("KILL", 10)])
async def test_killing_both_queries_of_a_pool_of_two_lets_the_other_eight_finish(
    read_path, kill, expected_successes
):
    reader, ids = (
        await read_path.open_reader(mysql=replace(read_path.settings.mysql, pool_size=2)),
        range(1000, 1010),
    )
    await reader.pages.fragments.get_ids_by_package([f"App {app_id}" for app_id in ids])

    async def find_both_threads():
        return len(threads := await find_blocked_threads(read_path)) == 2 and threads

    async with read_path.control.db.open_session() as lock_session:
        await lock_session.execute("LOCK TABLES tb_app WRITE")
        reads = [asyncio.create_task(search_app_name(read_path, reader, app_id)) for app_id in ids]
        for thread in await wait_until_async(find_both_threads):
            await read_path.run_sql(f"{kill} {thread}")
        await lock_session.execute("UNLOCK TABLES")
    results = await asyncio.gather(*reads, return_exceptions=True)

    assert (
        sum(result == f"App {app_id}" for app_id, result in zip(ids, results, strict=True))
        == expected_successes
    )
    assert sum(isinstance(result, UnavailableError) for result in results) == 10 - expected_successes


async def test_an_unresponsive_mysql_causes_errors_and_opens_the_breaker_but_causes_no_404(read_path, proxy):
    reader = await open_proxied_reader(proxy, read_path, timeout=1)
    assert await read_path.read_app_name(reader, 1499) == "App 1499"
    proxy.delay_responses(APP_QUERY)

    for app_id in (1000, 1001, 1002):
        with pytest.raises(UnavailableError, match="in time"):
            await read_path.read_app_name(reader, app_id)
    initial_count = QUERIES["catalogue"].get_total()
    with pytest.raises(UnavailableError):
        await read_path.read_app_name(reader, 1003)

    assert QUERIES["catalogue"].get_total() == initial_count
    assert await read_path.read_app_name(reader, 1499) == "App 1499"
    proxy.resume_forwarding()

    async def has_recovered():
        return (await asyncio.gather(read_path.read_app_name(reader, 1000), return_exceptions=True)) == [
            "App 1000"
        ]

    await wait_until_async(has_recovered)
    assert await read_path.read_app_name(reader, 1003) == "App 1003"


async def test_a_query_that_times_out_is_also_stopped_in_mysql(read_path):
    slow_query = "SELECT SUM(a.app_id ^ b.app_id ^ c.app_id) FROM tb_app a, tb_app b, tb_app c"
    async with GuardedDatabase(replace(read_path.settings.mysql, timeout=0.2), "catalogue") as db:
        with pytest.raises(UnavailableError):
            await db.fetch(slow_query)

    async def has_query_ended():
        return not await read_path.run_sql(
            "SELECT 1 FROM information_schema.processlist WHERE info LIKE %s", [f"%{slow_query}"]
        )

    await wait_until_async(has_query_ended, timeout=2)


async def test_connections_dropped_while_idle_fail_no_read(read_path, proxy):
    reader = await open_proxied_reader(proxy, read_path)
    await asyncio.gather(*(search_app_name(read_path, reader, app_id) for app_id in range(1000, 1020)))

    proxy.disconnect_clients()
    proxy.resume_forwarding()

    ids = range(1020, 1040)
    assert await asyncio.gather(*(search_app_name(read_path, reader, app_id) for app_id in ids)) == [
        f"App {n}" for n in ids
    ]
