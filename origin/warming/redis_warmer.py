"""Warms Redis with a plan's entries: loads them, rebuilds them on change, and renews them before expiry."""

import asyncio
import random
import time
from collections.abc import Iterable
from urllib.parse import quote

import msgspec
from prometheus_client import Counter

from origin.cache.entry import CacheEntry
from origin.cache.redis_cache import TTL_JITTER, RedisCache
from origin.catalogue import keys, request_target, routes
from origin.catalogue.request_target import RequestTarget, add_language
from origin.settings import Settings
from origin.warming.plan import Item, WarmingPlan, is_page
from origin.warming.queues import IDLE_SECONDS, Queue, pop_items
from origin.warming.varnish_warmer import VarnishWarmer
from origin.web.pages import PageLoader
from origin.web.reader import PageReader
from shelfedge.changelog.entries import LogEntry
from shelfedge.common.tasks import sleep_until_tick
from shelfedge.common.throttle import get_pause
from shelfedge.protocol.keys import ALL_KEY

# The maximum fraction of time spent loading, so that warming backs off if MySQL or the event loop is slow.
_DUTY_CYCLE = 0.25
# The fraction for changed items that no campaign pins, since a request rebuilds those that are read.
_UNPINNED_REBUILD_DUTY_CYCLE = 0.02
_MAX_REBUILD_PAUSE_SECONDS = 5
# Items per query. Rendering more at once would block the relay.
_BATCH_SIZE = 10
# Changes are debounced for one to two ticks, so that a burst of writes causes one rebuild.
_TICK_SECONDS = 0.5
_SAMPLE_SIZE = 6
# The maximum TTL of a pinned entry. The entries of longer campaigns are renewed.
_MAX_PIN_SECONDS = 7 * 86400
_APP_PAGES = (routes.APP, routes.APP_HTML)
_PROBE_PREFIX = "probe:"

LOADS = Counter("shelfedge_warm_loads", "Hot and pinned apps and pages put into Redis.", ["cause"])


class _PackageNameField(msgspec.Struct, rename="camel"):
    package_name: str | None


class RedisWarmer:
    """`reader` has no Redis tier, so renewed entries are loaded from the local cache or from MySQL."""

    def __init__(
        self, settings: Settings, reader: PageReader, redis_cache: RedisCache, varnish_warmer: VarnishWarmer
    ) -> None:
        self.plan = WarmingPlan()
        self._settings = settings
        self._reader = reader
        self._page_loaders = reader.pages.get_loaders_by_language()
        self._index = reader.loader.index
        self._redis_cache = redis_cache
        self._varnish_warmer = varnish_warmer
        self._changed_items: Queue = {}
        # The queue for each load cause, in descending priority.
        self._queues: dict[str, Queue] = {"changed": {}, "campaign": {}, "hot": {}, "renewed": {}}
        # Changed items that are not pinned, which move to the "changed" queue from `_next_rebuild_at`.
        self._throttled_items: Queue = {}
        self._next_rebuild_at = 0.0
        self._loading: list[Item] = []
        # The stamp and surrogate keys of each list page. App entries are tracked by their app key.
        self._page_versions: dict[Item, tuple[int, str]] = {}
        reader.follower.listeners.append(self._record_entry)

    @property
    def is_warm(self) -> bool:
        is_loaded = len(self._varnish_warmer.pinned) == len(self.plan.pinned) and not self._queues["campaign"]
        return is_loaded and self._varnish_warmer.are_nodes_warm

    def set_plan(self, plan: WarmingPlan) -> None:
        old_plan, self.plan = self.plan, plan
        self._varnish_warmer.unpin_items([item for item in old_plan.pinned if item not in plan.pinned])
        self._page_versions = {
            page: cached for page, cached in self._page_versions.items() if page in plan.items
        }
        for item in old_plan.items.keys() - plan.items.keys():
            for queue in self._queues.values():
                queue.pop(item, None)
        self._enqueue_items(
            item
            for item in plan.items
            if item not in old_plan.items or plan.pinned.get(item, 0) > old_plan.pinned.get(item, 0)
        )

    def _enqueue_items(self, items: Iterable[Item]) -> None:
        pinned, reserve = self.plan.pinned, self.plan.reserve
        for item in items:
            self._queues["campaign" if item in pinned or item in reserve else "hot"][item] = None

    def _record_entry(self, entry: LogEntry) -> None:
        if ALL_KEY in entry.hard_keys or ALL_KEY in entry.soft_keys:
            # Until the pinned items are reloaded into Redis, each Varnish request would query MySQL.
            self._varnish_warmer.unpin_items(list(self._varnish_warmer.pinned))
            self._enqueue_items(item for item in self.plan.items if item not in self._page_versions)
        # On a busy store, counters soft-purge most hot apps every few seconds, and reads refresh those pages.
        for changed_keys, items in ((entry.hard_keys, self.plan.items), (entry.soft_keys, self.plan.pinned)):
            for key in changed_keys:
                if (item := key.removeprefix(keys.APP_KEY_PREFIX)) != key and item in items:
                    self._changed_items[item] = None

    async def run_monitor(self) -> None:
        renewal_interval = self._settings.cache.redis_ttl / 2
        renew_at = time.monotonic() + renewal_interval
        while True:
            changed_items, self._changed_items = self._changed_items, {}
            stale = [
                page for page, cached in self._page_versions.items() if not self._index.is_valid(*cached)
            ]
            for page in stale:
                del self._page_versions[page]
            await asyncio.sleep(_TICK_SECONDS)
            for item in [*stale, *changed_items]:
                (self._queues["changed"] if item in self.plan.pinned else self._throttled_items)[item] = None
            if not any(self._queues.values()):
                await self._detect_data_loss()
            if time.monotonic() >= renew_at and not self._queues["renewed"]:
                self._queues["renewed"].update(self.plan.items)
                renew_at = time.monotonic() + renewal_interval

    async def _detect_data_loss(self) -> None:
        """Sample a few keys to detect that Redis, or one of its nodes, has been flushed."""
        sample = random.sample(list(self.plan.items), min(_SAMPLE_SIZE, len(self.plan.items)))
        if not sample or self._loading or len(await self._redis_cache.get_many(sample)) == len(sample):
            return
        # Probe with a write first, to skip the reload if Redis is unavailable or out of memory.
        probe = {
            f"{_PROBE_PREFIX}{n}": CacheEntry("", b"", stamp=self._index.position)
            for n in range(_SAMPLE_SIZE)
        }
        self._redis_cache.put(probe, 2)
        await self._redis_cache.flush()
        cached = await self._redis_cache.get_many([*probe, *sample])
        if probe.keys() <= cached.keys():
            missing_items = [item for item in sample if item not in cached]
            self._enqueue_items(self.plan.items if 3 * len(missing_items) >= len(sample) else missing_items)

    async def run_loader(self) -> None:
        while True:
            if not self._queues["changed"] and time.monotonic() >= self._next_rebuild_at:
                self._queues["changed"] |= dict.fromkeys(pop_items(self._throttled_items, _BATCH_SIZE))
            # Alternate "changed" with the next queue, so that continuous writes cannot starve a campaign.
            causes = [cause for cause, queue in self._queues.items() if queue][:2]
            for cause in causes if "changed" in causes else causes[:1]:
                await self._load_batch(cause)
            if not causes:
                await sleep_until_tick(IDLE_SECONDS)

    async def _load_batch(self, cause: str) -> None:
        rate, started_at = self._settings.popularity.warm_rate, time.monotonic()
        # Limit the batch to one second of `warm_rate`, assuming four entries per app and language.
        batch = pop_items(self._queues[cause], min(_BATCH_SIZE, 1 + rate // (4 * len(self._page_loaders))))
        self._loading = items = [item for item in batch if item in self.plan.items]
        try:
            entries_by_item = await self._build_entries(items)
            for item, entries in entries_by_item.items():
                self._redis_cache.put(entries, self._get_ttl(item))
            await self._redis_cache.flush()
        except BaseException:
            self._queues[cause].update(dict.fromkeys(items))
            raise
        finally:
            self._loading = []
        for item, entries in entries_by_item.items():
            self._forward_item_to_varnish(item, entries, cause)
        LOADS.labels(cause).inc(len(items))
        elapsed, entry_count = time.monotonic() - started_at, sum(map(len, entries_by_item.values()))
        if cause == "changed" and not self.plan.pinned.keys() >= set(items):
            pause = min(get_pause(elapsed, _UNPINNED_REBUILD_DUTY_CYCLE), _MAX_REBUILD_PAUSE_SECONDS)
            self._next_rebuild_at = time.monotonic() + pause
        await asyncio.sleep(get_pause(elapsed, _DUTY_CYCLE, min_pause=entry_count / rate - elapsed))

    def _get_ttl(self, item: Item) -> float:
        settings = self._settings
        pin_seconds = min(self.plan.pinned.get(item, 0) - time.time(), _MAX_PIN_SECONDS)
        return max(settings.cache.redis_ttl * settings.popularity.hot_factor, pin_seconds / (1 - TTL_JITTER))

    def _forward_item_to_varnish(self, item: Item, entries: dict[str, CacheEntry], cause: str) -> None:
        varnish_warmer = self._varnish_warmer
        paths = varnish_warmer.filter_origin_paths(
            [key for key, entry in entries.items() if is_page(key) and entry.status == 200]
        )
        is_new = item in self.plan.pinned and item not in varnish_warmer.pinned
        if item in self.plan.pinned:
            varnish_warmer.pinned[item] = paths
        if is_new or cause == "changed":
            varnish_warmer.enqueue_paths(paths, self._index.position, is_changed=not is_new)

    async def _build_entries(self, items: list[Item]) -> dict[Item, dict[str, CacheEntry]]:
        """Build the entries of `items` in every language."""
        app_ids, paths = [item for item in items if not is_page(item)], list(filter(is_page, items))
        entries_by_item: dict[Item, dict[str, CacheEntry]] = {item: {} for item in items}
        for language, pages in self._page_loaders.items():
            for item, entries in (await self._build_apps(app_ids, language, pages)).items():
                entries_by_item[item] |= entries
            # Prefetch all shelves in two queries, rather than two queries per shelf.
            targets = [request_target.parse_target(add_language(p, language), pages.languages) for p in paths]
            await pages.fragments.get_shelves(list({target.name for target in targets if target.name}))
            for path, target in zip(paths, targets, strict=True):
                entries_by_item[path][target.canonical], _ = await pages.get(target)
        for path in paths:
            # The default language's entry is the oldest, and every language has the same surrogate keys.
            entry = entries_by_item[path][path]
            if (version := self._page_versions.get(path)) and not self._index.is_valid(*version):
                # A renewal has overtaken `run_monitor`, and only a changed page is requested from Varnish.
                self._changed_items[path] = None
            self._page_versions[path] = entry.stamp, entry.keys
        return entries_by_item

    async def _build_apps(
        self, app_ids: list[str], language: str, pages: PageLoader
    ) -> dict[Item, dict[str, CacheEntry]]:
        """Build the entries of `app_ids` in `language`, with one query per entry type."""
        loader = self._reader.loader
        ids_by_key = {pages.fragments.build_card_key(app_id): app_id for app_id in app_ids}
        cards = await loader.get_many(pages.fragments.card_source, ids_by_key)
        entries_by_item = {app_id: {key: cards[key]} for key, app_id in ids_by_key.items()}
        bodies = {app_id: cards[key].body for key, app_id in ids_by_key.items() if cards[key].body}
        ids_by_route = {route: {app_id: app_id for app_id in bodies} for route in _APP_PAGES}
        ids_by_route[routes.PACKAGE] = {
            name: app_id
            for app_id, body in bodies.items()
            if app_id in self.plan.pinned
            and (name := msgspec.json.decode(body, type=_PackageNameField).package_name)
        }
        for route, ids_by_name in ids_by_route.items():
            names = {
                add_language(route.prefix + quote(name, safe=""), language): name for name in ids_by_name
            }
            targets = {
                path: RequestTarget(route, path, name, language=language) for path, name in names.items()
            }
            for path, entry in (await loader.get_many(pages.sources[route], targets)).items():
                entries_by_item[ids_by_name[names[path]]][path] = entry
        return entries_by_item
