"""nginx coalesces the misses that follow a change to a cached page."""

import asyncio

import pytest
import pytest_asyncio

from shelfedge.protocol import headers
from shelfedge.protocol.backends import Backend
from tests.edge.fixture import EdgeChain, replace_text
from tests.harness.waiting import wait_until_async

pytestmark = pytest.mark.asyncio(loop_scope="module")

READER_COUNT = 5
KEY = "app/1"
# Without Brotli, whose background job would replace the entry.
GZIP = {"Accept-Encoding": "gzip"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def module_chain(module_edge_fixture):
    """One server is both origin and backend. A waiter has a long timeout, so a lost wakeup fails its test."""
    server = await module_edge_fixture.start_server()
    backends = [Backend(url=f"http://{server.address}", path="/site")]
    varnish = await module_edge_fixture.start_varnish(server, backends=backends)
    edit = replace_text("new_lru_cache(256), 0.1", "new_lru_cache(256), 60")
    nginx = await module_edge_fixture.start_nginx(varnish, backends=backends, workers=1, edit=edit)
    return EdgeChain(module_edge_fixture, server, varnish, nginx)


@pytest.fixture(params=["/v1/apps/1", "/site/1"])
def page(request):
    return request.param


async def start_refresh(chain, page):
    """Change the cached `page` to version 2. Return its delayed read, and the event that releases it."""
    await chain.nginx.warm_cache(page, GZIP)
    chain.origin.version = 2
    await chain.edge_fixture.log_change(KEY)
    release_event = chain.origin.delay_next_response()
    read = asyncio.create_task(chain.nginx.get(page, GZIP))
    await chain.origin.response_delayed.wait()
    return read, release_event


async def start_readers(chain, page):
    reads = asyncio.gather(*(chain.nginx.get(page, GZIP) for _ in range(READER_COUNT)))

    async def are_requests_open():
        # The count includes the delayed read and this request.
        return f"Writing: {READER_COUNT + 2} " in (await chain.nginx.request_private("/status")).text

    await wait_until_async(are_requests_open)
    return reads


async def test_readers_of_a_changed_page_share_one_fetch(chain, page):
    first_read, release_event = await start_refresh(chain, page)
    reads = await start_readers(chain, page)

    release_event.set()

    assert (await first_read).version == 2
    assert {(response.version, response.cache) for response in await reads} == {(2, "nginx; hit")}


async def test_a_reader_never_gets_a_fetch_that_began_before_a_confirmed_change(chain, page):
    first_read, release_event = await start_refresh(chain, page)
    chain.origin.version = 3
    await chain.edge_fixture.log_change(KEY)
    reads = await start_readers(chain, page)

    release_event.set()

    assert (await first_read).version == 2
    assert {response.version for response in await reads} == {3}


async def test_readers_share_no_response_that_has_become_uncacheable(chain, page):
    await chain.nginx.warm_cache(page, GZIP)
    chain.origin.headers = {"Cache-Control": "private, no-store", headers.CDN_CACHE_CONTROL: "no-store"}
    await chain.edge_fixture.log_change(KEY)
    release_event = chain.origin.delay_next_response()
    first_read = asyncio.create_task(chain.nginx.get(page, GZIP))
    await chain.origin.response_delayed.wait()
    reads = await start_readers(chain, page)

    release_event.set()

    assert not any(response.is_hit for response in [await first_read, *await reads])
    assert chain.origin.fetches[page] == READER_COUNT + 2
