"""nginx's cache: entries stored in a ring buffer, and validated against the changed buckets."""

import asyncio
from random import Random

import pytest

from shelfedge.protocol import edges, headers
from tests.edge.fake_server import create_handler
from tests.edge.fixture import replace_text, send_raw_request

pytestmark = pytest.mark.asyncio(loop_scope="module")

LONG_TTL = {headers.CDN_CACHE_CONTROL: "max-age=3600"}
PLAIN = {"Accept-Encoding": "identity"}


def edit_ring_only(text):
    """Disable the workers' decoded entries, so that every hit reads the ring."""
    return replace_text("local entry = get_decoded_entry(name)", "local entry")(text)


async def start_small_cache(edge_fixture, edit=str):
    origin = await edge_fixture.start_server()
    varnish = await edge_fixture.start_varnish(origin)
    nginx = await edge_fixture.start_nginx(varnish, memory_mb=1, edit=lambda text: edit(edit_ring_only(text)))
    return origin, nginx


async def test_concurrent_reads_get_intact_bodies_while_the_ring_wraps(edge_fixture):
    origin, nginx = await start_small_cache(edge_fixture)
    random = Random(1)
    sizes = [0, 1, 128 * 1024, *(random.randrange(20_000) for _ in range(80))]
    bodies = {f"/v1/apps/{number}": random.randbytes(size).hex() for number, size in enumerate(sizes, 1)}
    origin.handlers |= {page: create_handler(LONG_TTL, body) for page, body in bodies.items()}

    async def read_pages(pages):
        responses = [await nginx.get(page, PLAIN) for page in pages]
        assert [response.text for response in responses] == [bodies[page] for page in pages]
        return sum(response.cache == "nginx; hit" for response in responses)

    hit_counts = await asyncio.gather(*(read_pages(random.choices(list(bodies), k=150)) for _ in range(6)))

    assert 100 < sum(hit_counts) < 700


@pytest.mark.parametrize(
    ("edit", "cache_status"),
    [(str, "nginx; hit"), (replace_text("RENEWAL_AGE = 0.75", "RENEWAL_AGE = 1"), "fwd=miss")],
)
async def test_a_page_that_is_read_survives_the_eviction_of_others(edge_fixture, edit, cache_status):
    origin, nginx = await start_small_cache(edge_fixture, edit)
    await nginx.warm_cache("/v1/home")
    statuses = []

    for number in range(1, 30):
        origin.handlers[page := f"/v1/apps/{number}"] = create_handler(LONG_TTL, "1" * 100_000)
        await nginx.get(page, PLAIN)
        statuses.append((await nginx.get("/v1/home")).cache)

    assert max(statuses).endswith(cache_status)


async def test_a_page_that_changes_often_evicts_no_other(edge_fixture):
    origin, nginx = await start_small_cache(edge_fixture)
    await nginx.warm_cache("/v1/home")

    for version in range(30):
        body = f"{version} {'x' * (100_000 + version)}"
        origin.handlers["/v1/apps/1"] = create_handler(LONG_TTL | {headers.SURROGATE_KEY: "app/1"}, body)
        await edge_fixture.log_change("app/1")
        assert (await nginx.warm_cache("/v1/apps/1", PLAIN)).text == body

    assert (await nginx.get("/v1/home")).cache == "nginx; hit"


@pytest.mark.parametrize(
    ("edit", "served"), [(str, "/v1/apps/2"), (replace_text(":decode() == name", ":decode()"), "/v1/apps/1")]
)
async def test_a_hash_collision_never_serves_another_page(edge_fixture, edit, served):
    collide = replace_text("ngx_murmur_hash2(name, #name)", "ngx_murmur_hash2(name, 1)")
    _, nginx = await start_small_cache(edge_fixture, lambda text: edit(collide(text)))
    await nginx.warm_cache("/v1/apps/1")

    assert (await nginx.get("/v1/apps/2")).text.split()[1] == served


async def test_a_worker_that_dies_with_the_lock_only_empties_the_cache(edge_fixture):
    exit_with_lock = replace_text(
        "local function read_record(name)",
        'local function read_record(name) if name:find("/v1/apps/9") then lock_ring() os.exit(1) end',
    )
    _, nginx = await start_small_cache(edge_fixture, exit_with_lock)
    await nginx.warm_cache("/v1/apps/1")

    assert not await send_raw_request(nginx.public, b"GET /v1/apps/9 HTTP/1.0\r\n\r\n")

    assert (await nginx.get("/v1/apps/1")).cache == "varnish; hit, nginx; fwd=miss"
    assert (await nginx.get("/v1/apps/1")).cache == "nginx; hit"


async def test_long_urls_that_differ_only_at_their_ends_keep_their_own_entries(chain):
    pages = [f"/v1/packages/{'a' * 200}{number}" for number in range(2)]
    for page in pages:
        await chain.nginx.warm_cache(page)

    assert [(await chain.nginx.get(page)).text.split()[1] for page in pages] == pages


async def test_purges_of_many_other_keys_leave_pages_cached(chain):
    pages = [f"/v1/apps/{number}" for number in range(1, 21)]
    for page in pages:
        await chain.nginx.warm_cache(page)

    # About a minute of a busy store's counters.
    for first in range(1000, 21_000, 500):
        await chain.edge_fixture.log_change(*(f"app/{number}" for number in range(first, first + 500)))

    assert {(await chain.nginx.get(page)).cache for page in pages} == {"nginx; hit"}


async def test_a_large_page_is_stored_in_a_cache_full_of_small_ones(edge_fixture):
    origin = await edge_fixture.start_server()
    nginx = await edge_fixture.start_nginx(await edge_fixture.start_varnish(origin), memory_mb=1)
    small = [f"/v1/apps/{number}" for number in range(1, 1500)]
    for page in small:
        await nginx.get(page)
    statuses = [(await nginx.explain_url(page, {"Accept-Encoding": "gzip"})).status for page in small]
    assert edges.NOT_CACHED in statuses
    origin.handlers["/v1/home"] = create_handler(LONG_TTL, "1" * 30_000)

    assert len((await nginx.warm_cache("/v1/home", PLAIN)).body) == 30_000


@pytest.mark.parametrize("later", [1, 150, 450])
async def test_a_change_invalidates_its_entry_after_any_number_of_later_changes(chain, later):
    changed, untouched = "/v1/apps/1", "/v1/apps/2"
    await asyncio.gather(chain.nginx.warm_cache(changed), chain.nginx.warm_cache(untouched))
    chain.origin.version = 2

    await chain.edge_fixture.log_change("app/1")
    for first in range(0, later, 50):
        await chain.edge_fixture.log_change(
            *(f"other/{number}" for number in range(first, min(first + 50, later)))
        )

    assert (await chain.nginx.get(changed)).version == 2
    assert (await chain.nginx.get(untouched)).cache == "nginx; hit"
