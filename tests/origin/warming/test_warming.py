"""Signals, hot apps and campaigns on a full stack."""

import json
import re
import time

import pytest
import redis

from origin.web import build
from shelfedge.protocol import edges, headers
from tests.harness.stacks import send_request
from tests.harness.waiting import wait_until

TTL, HOT_FACTOR = 4, 50
CONFIG = f"""
cache.redis_ttl = {TTL}
store.languages = ["en", "de"]
popularity = {{apply_interval = 0.1, hot_top = 2, hot_factor = {HOT_FACTOR}, campaign_apps = 3}}
"""


class StoreClient:
    def __init__(self, stack):
        self.stack, self.call_admin, self.wait_until = stack, stack.call_admin, stack.wait_until
        self.config = stack.config
        self.redis = redis.Redis.from_url(stack["redis"][0])

    def create_apps(self, count):
        ids = [self.stack.generate_id() for _ in range(count)]
        apps = [{"appId": n, "appName": f"App {n}", "packageName": f"org.app{n}"} for n in ids]
        self.call_admin("POST", "/v1/apps", {"apps": apps})
        return ids

    def get_shelf_ids(self, slug):
        return [app["appId"] for app in self.stack.get(f"/v1/shelves/{slug}").json()["apps"]]

    def get_redis_ttl(self, key):
        return self.redis.pttl(build.compute_redis_namespace(self.config) + key) / 1000

    def read_cached_bodies(self, path):
        """Return each Varnish node's cached body for `path`, without filling its cache."""
        fields = {headers.SECRET: self.config.control.edge_secret, edges.EXPLAIN: "1"}
        try:
            return [
                send_request("GET", f"http://{address}{path}", headers=fields).text
                for address in self.config.peers.varnish
            ]
        except OSError:
            return [""]

    def create_campaign(self, name, starts_in=60, expect=200, **fields):
        now = time.time()
        body = {"name": name, "shelf": name, "start": now + starts_in, "end": now + starts_in + 3600} | fields
        return self.call_admin("POST", "/v1/campaigns", body, expect=expect).json()

    def get_log_head(self):
        return self.stack.run_sql("SELECT MAX(position) FROM tb_change_log")


@pytest.fixture(scope="module")
def store(start_module_stack):
    store = StoreClient(start_module_stack("--empty", "--edges", 2, config=CONFIG))
    yield store
    store.redis.close()


def test_signals_reorder_the_charts_and_only_top_ranked_apps_become_hot(store, tmp_path):
    first, second, third = store.create_apps(3)
    body = {"signals": [{"appId": first, "event": "view", "count": 9000}]}
    assert [store.call_admin("POST", "/v1/signals", body).json()["counted"] for _ in range(2)] == [1, 0]
    (file := tmp_path / "signals.csv").write_text(f"app_id,installs\n{third},700\n{second},800\n")
    assert store.stack.run("signals", file).stdout.startswith("Counted 2 of 2 signals")

    store.wait_until(
        lambda: store.get_shelf_ids("top")[:3] == store.get_shelf_ids("rising")[:3] == [first, second, third]
    )
    store.wait_until(lambda: store.get_redis_ttl(f"/v1/apps/{second}") > 2 * TTL)
    assert store.get_redis_ttl(second) > TTL * HOT_FACTOR * 0.75
    store.stack.get(f"/apps/{third}")
    assert 0 < store.wait_until(lambda: max(store.get_redis_ttl(f"/apps/{third}"), 0)) <= 2 * TTL

    previous = store.get_log_head()
    for n in range(20):
        store.call_admin("POST", "/v1/signals", [{"appId": first, "event": "view", "id": n}])
    # Shorten the Redis TTL to 60 s, so that a later long TTL proves a renewal.
    store.wait_until(
        lambda: store.redis.expire(build.compute_redis_namespace(store.config) + f"/apps/{first}", 60)
    )
    store.wait_until(lambda: store.get_redis_ttl(f"/apps/{first}") > TTL * HOT_FACTOR * 0.75)
    assert store.get_log_head() == previous


def test_a_large_signal_batch_is_ingested_atomically(store, tmp_path):
    (app,) = store.create_apps(1)
    rows = "appId,event\n" + f"{app},view\n" * 2000
    problem = store.call_admin("POST", "/v1/signals", f"{rows}{app},teleport\n", expect=422).json()
    assert "line 2002: 'teleport'" in problem["detail"]
    (file := tmp_path / "bad.csv").write_text(f"{rows}{app},teleport\n")
    result = store.stack.run("signals", file)
    assert (result.returncode, "line 2002: 'teleport'" in result.stderr) == (2, True)
    assert store.call_admin("POST", "/v1/signals", rows).json()["counted"] == 2000
    assert store.stack.run_sql("SELECT SUM(views) FROM tb_signal WHERE app_id = %s", [app]) == [(2000,)]


def test_the_nginx_access_log_is_ingested_as_views(store):
    (app,) = store.create_apps(1)
    for path in (f"/v1/apps/{app}", f"/apps/{app}", f"/v1/packages/org.app{app}"):
        store.stack.get(path)
    (log,) = store.stack.dir.rglob("access.log")
    store.wait_until(lambda: f"org.app{app}" in log.read_text())
    assert store.call_admin("POST", "/v1/signals", log.read_bytes()).json()["counted"] >= 3
    assert store.stack.run_sql("SELECT SUM(views) FROM tb_signal WHERE app_id = %s", [app]) == [(3,)]


def test_after_a_change_hot_pages_are_rebuilt_on_every_node_without_a_request(store):
    ids = store.create_apps(3)
    store.call_admin("PUT", "/v1/shelves/featured", {"title": "Featured", "appIds": ids})
    store.wait_until(
        lambda: (
            store.get_redis_ttl("/v1/shelves/featured") > 2 * TTL and store.get_redis_ttl(ids[0]) > 2 * TTL
        )
    )
    store.call_admin("PATCH", f"/v1/apps/{ids[0]}", {"appName": "Renamed"})
    for path in ("/v1/home", "/", "/v1/shelves/featured", f"/v1/apps/{ids[0]}", f"/apps/{ids[0]}"):
        for url in (path, f"{path}?lang=de"):
            # On a slow machine, each batch of rebuilds waits for 5 s.
            wait_until(lambda url=url: all("Renamed" in body for body in store.read_cached_bodies(url)), 60)
    assert store.get_redis_ttl(f"{ids[0]}@de") > 2 * TTL


def test_a_soft_purge_does_not_rebuild_a_hot_app(store):
    ids = soft_id, hard_id = store.create_apps(2)
    store.call_admin("PUT", "/v1/shelves/featured", {"title": "Featured", "appIds": ids})
    store.wait_until(lambda: all(store.get_redis_ttl(f"/apps/{app_id}") > 2 * TTL for app_id in ids))

    def wait_for_rebuild(app_id):
        store.call_admin("PATCH", f"/v1/apps/{app_id}", {"appName": "Renamed"})
        store.wait_until(
            lambda: all("Renamed" in body for body in store.read_cached_bodies(f"/apps/{app_id}"))
        )

    wait_for_rebuild(soft_id)
    store.call_admin("POST", "/v1/purge", {"keys": [f"app/{soft_id}"], "soft": True})
    wait_for_rebuild(hard_id)

    # Varnish still has the expired object.
    assert "ttl=-" in store.stack.get(f"/apps/{soft_id}", at=store.stack["varnish"][0]).cache_status


def test_a_campaign_pins_predicted_apps_everywhere_and_again_after_a_flush(store):
    on_sale, wished, in_cart, viewed, glanced = store.create_apps(5)
    rows = f"app,views,wishlist,cart\n{wished},0,9000,0\n{in_cart},0,0,5000\n"
    rows += f"{viewed},80000,0,0\n{glanced},50000,0,0"
    store.call_admin("POST", "/v1/signals", rows)
    assert store.create_campaign("sale", appIds=[on_sale])["campaign"]["state"] == "warming"
    paths = ["/v1/shelves/sale", f"/apps/{on_sale}", f"/v1/packages/org.app{wished}"]
    paths += [f"/v1/apps/{app}" for app in (on_sale, wished, in_cart, viewed)]
    paths += [f"{path}?lang=de" for path in paths]

    def is_cached_everywhere():
        return all(all(store.read_cached_bodies(path)) and store.get_redis_ttl(path) > 3660 for path in paths)

    store.wait_until(lambda: store.call_admin("GET", "/v1/campaigns/sale").json()["warm"])
    assert is_cached_everywhere()
    assert not any(store.read_cached_bodies(f"/v1/apps/{glanced}"))
    assert store.get_redis_ttl(f"/v1/apps/{glanced}") > 2 * TTL

    store.call_admin("PATCH", f"/v1/apps/{wished}", {"price": 0.5})
    assert {
        response.json()["price"] for response in store.stack.get_from_all_edges(f"/v1/apps/{wished}")
    } == {0.5}

    store.call_admin("POST", "/v1/purge", {"all": True})
    store.wait_until(is_cached_everywhere)
    store.stack.kill_server("varnish", 1)
    store.redis.flushall()
    store.wait_until(is_cached_everywhere)

    assert store.call_admin("DELETE", "/v1/campaigns/sale").json()["campaign"]["state"] == "ended"
    store.wait_until(
        lambda: 'shelfedge_warm_items{kind="pinned"} 0' in store.call_admin("GET", "/metrics").text
    )


def test_the_command_creates_lists_and_ends_a_campaign(store):
    def run_campaign_command(*args):
        return store.stack.run("campaign", *args)

    times = ("--start", "2099-11-11T00:00+08:00", "--end", "12 Nov 2099")
    result = run_campaign_command("create", "d11", "--shelf", "doubles", "--apps", "1,2", *times)
    assert result.stdout == "d11: scheduled, shelf doubles, 2099-11-10 16:00:00 to 2099-11-12 00:00:00 UTC\n"
    assert "d11" in [
        campaign["name"]
        for campaign in json.loads(run_campaign_command("--json", "list").stdout)["campaigns"]
    ]
    assert run_campaign_command("end", "d11").stdout.startswith("d11: ended")


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"start": "2099-01-02", "end": "2099-01-01"}, 422, "end: must be after the start"),
        ({"start": "2020-01-01", "end": "2020-01-02"}, 422, "end: has passed"),
        ({"start": "whenever"}, 422, "start: 'whenever' is not a time"),
        ({"end": "01/02/2099"}, 422, "day or the month first"),
        ({"appIds": None}, 422, "there is no shelf bad"),
        ({"appIds": ["x"]}, 422, "appIds"),
        ({"shelf": "No Slug"}, 422, "shelf"),
        ({"budget": 5}, 422, "budget"),
        ({"name": "taken"}, 409, "taken exists"),
    ],
)
def test_an_invalid_campaign_is_rejected_with_its_cause_and_changes_nothing(store, fields, status, cause):
    store.create_campaign("taken", shelf="top", start="2099-01-01", end="2099-01-02")
    previous = store.call_admin("GET", "/v1/campaigns").json()
    invalid_fields = {"name": "bad", "shelf": "bad", "appIds": [1]} | fields
    assert re.search(cause, store.create_campaign(expect=status, **invalid_fields)["detail"])
    assert store.call_admin("GET", "/v1/campaigns").json() == previous
    assert store.stack.get("/v1/shelves/bad").status == 404
