"""Page fragments. Each is cached separately, so rebuilding a list page after an app change runs one query."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import msgspec
from anyascii import anyascii
from msgspec import Struct

from origin.cache.entry import CacheEntry
from origin.cache.loader import ArgumentT, CacheTier, Load, LoadSource, TieredLoader
from origin.cache.query_limiter import QueryClass, QueryLimiter
from origin.catalogue import keys, reads
from origin.catalogue.localization import TranslationReader, translate_apps
from origin.catalogue.reads import StoredCategory
from origin.catalogue.routes import PAGE_SIZE
from origin.search.query import search_apps
from shelfedge.changelog.entries import LogEntry
from shelfedge.mysql.pool import Database
from shelfedge.protocol.keys import build_family_key

# The maximum number of values in one `IN (…)`.
BATCH_SIZE = 400
_MAX_OUTDATED_CARDS = 20_000
# Skipping this many index entries takes about as much MySQL time as one additional query.
ROWS_PER_QUERY = 1000
# Requests past the third page come mostly from crawlers.
_DEEP_PAGE_OFFSET = 3 * PAGE_SIZE - 1
# One query reads the ids of this many category pages, since one change of `downloads` invalidates them all.
_CATEGORY_BLOCK_SIZE = 10 * PAGE_SIZE
# The maximum number of other apps by the same developer on an app's page.
MAX_DEVELOPER_APPS = 12

_encode = msgspec.json.Encoder().encode


class StoredShelf(Struct, array_like=True):
    title: str
    ids: list[str]
    # The subset of `ids` that is unpublished or does not exist.
    absent: set[str]


class _CategoryQuery(NamedTuple):
    category_id: int
    offset: int


class _SearchQuery(NamedTuple):
    text: str
    excluded_id: str | None
    offset: int
    limit: int


class FragmentLoader:
    """Loads the fragments of one language.

    A card's cache key is its app id; other fragments use `TYPE:ARGUMENTS`. With `translations`, the key of a
    fragment that contains text ends in @LANGUAGE.
    """

    def __init__(
        self,
        loader: TieredLoader,
        db: Database,
        limiter: QueryLimiter,
        translations: TranslationReader | None = None,
    ) -> None:
        self._translations = translations
        self._key_suffix = f"@{translations.language}" if translations else ""
        self._loader = loader
        self._db = db
        self._limiter = limiter
        self._outdated_ids: set[str] = set()
        self.card_source = self._create_batched_source(self._load_cards, QueryClass.APPS)
        self._package_source = self._create_batched_source(self._load_packages, QueryClass.PACKAGES)
        self._developer_source = self._create_batched_source(self._load_developers, QueryClass.APPS)
        self._shelf_source = self._create_batched_source(self._load_shelves, QueryClass.SHELVES)
        self._category_source = self._create_batched_source(self._load_categories, QueryClass.SHELVES)
        self._index_source = self._create_unbatched_source(self._load_category_index)
        self._banner_source = self._create_unbatched_source(self._load_banners)
        self._category_apps_source = self._create_unbatched_source(self._load_category_app_ids)
        self._search_source = self._create_unbatched_source(self._load_search_results)

    def build_card_key(self, app_id: str) -> str:
        return app_id + self._key_suffix

    def record_entry(self, entry: LogEntry) -> None:
        """Record the locally cached cards that `entry` soft-purges."""
        if len(self._outdated_ids) > _MAX_OUTDATED_CARDS:
            self._outdated_ids.clear()
        for key in entry.soft_keys:
            app_id = key.removeprefix(keys.APP_KEY_PREFIX)
            if app_id != key and self._loader.local.peek_entry(self.build_card_key(app_id)):
                self._outdated_ids.add(app_id)

    async def _reload_outdated_cards(self, app_ids: list[str]) -> None:
        """Load the outdated cards of `app_ids` and of other lists, which would each run a query for a few."""
        batch = self._outdated_ids.intersection(app_ids)
        self._outdated_ids -= batch
        while self._outdated_ids and len(batch) < BATCH_SIZE:
            batch.add(self._outdated_ids.pop())
        await self.get_card_entries(list(batch))

    async def get_cards(self, app_ids: list[str]) -> list[bytes]:
        """Return the JSON card of each published app among the distinct `app_ids`, in order."""
        return list((await self.get_cards_by_id(app_ids)).values())

    async def get_cards_by_id(self, app_ids: list[str]) -> dict[str, bytes]:
        if not self._outdated_ids.isdisjoint(app_ids):
            await self._reload_outdated_cards(app_ids)
        entries, _ = await self.get_card_entries(app_ids)
        return {
            app_id: entry.body for app_id, entry in zip(app_ids, entries, strict=True) if entry and entry.body
        }

    def get_card_entries(
        self, app_ids: list[str], filter_ids: Callable[[list[str]], list[str]] = list
    ) -> Awaitable[tuple[list[CacheEntry | None], CacheTier]]:
        """Return the card entries. An entry is None for an uncached id that `filter_ids` excludes."""
        if not (suffix := self._key_suffix):
            return self._loader.get_ordered_entries(self.card_source, app_ids, str, filter_ids)

        def parse_id(key: str) -> str:
            return key.removesuffix(suffix)

        def filter_keys(card_keys: list[str]) -> list[str]:
            return [app_id + suffix for app_id in filter_ids(list(map(parse_id, card_keys)))]

        card_keys = [app_id + suffix for app_id in app_ids]
        return self._loader.get_ordered_entries(self.card_source, card_keys, parse_id, filter_keys)

    async def get_developer_app_ids(self, developers: list[str]) -> dict[str, list[str]]:
        """Return up to MAX_DEVELOPER_APPS + 1 ids for each of `developers`."""
        names_by_key = {f"developer:{name}": name for name in developers}
        entries = await self._loader.get_many(self._developer_source, names_by_key)
        return {names_by_key[key]: entry.body.decode().split() for key, entry in entries.items()}

    async def get_ids_by_package(self, package_names: list[str]) -> list[str]:
        """Return the ids of the published apps whose package name is in `package_names`, in order."""
        names_by_key = {f"package:{name}": name for name in package_names}
        entries = await self._loader.get_many(self._package_source, names_by_key)
        # Fragments can have different stamps, so a renamed app could match twice.
        return list(dict.fromkeys(entry.body.decode() for entry in entries.values() if entry.body))

    async def get_shelves(self, slugs: list[str]) -> dict[str, StoredShelf]:
        slugs_by_key = {f"shelf:{slug}{self._key_suffix}": slug for slug in slugs}
        entries = await self._loader.get_many(self._shelf_source, slugs_by_key)
        return {
            slugs_by_key[key]: msgspec.json.decode(entry.body, type=StoredShelf)
            for key, entry in entries.items()
            if entry.body
        }

    async def get_category(self, slug: str) -> StoredCategory | None:
        entry, _ = await self._loader.get(self._category_source, f"category:{slug}{self._key_suffix}", slug)
        return msgspec.json.decode(entry.body, type=StoredCategory) if entry.body else None

    async def get_category_index(self) -> CacheEntry:
        """Return the categories that have a published app, as a JSON list."""
        return (await self._loader.get(self._index_source, f"index:{self._key_suffix}", None))[0]

    async def get_banner_slugs(self) -> list[str]:
        entry, _ = await self._loader.get(self._banner_source, "banners:", None)
        return entry.body.decode().split()

    async def get_category_app_ids(self, category_id: int, page: int) -> list[str]:
        """Return the ids on `page`, followed by the first id of the next page."""
        block_index, start = divmod((page - 1) * PAGE_SIZE, _CATEGORY_BLOCK_SIZE)
        query = _CategoryQuery(category_id, block_index * _CATEGORY_BLOCK_SIZE)
        entry, _ = await self._loader.get(
            self._category_apps_source, f"members:{category_id}:{block_index}", query
        )
        return entry.body.decode().split()[start : start + PAGE_SIZE + 1]

    async def search_app_ids(
        self, text: str, excluded_id: str | None, offset: int, limit: int
    ) -> tuple[list[str], str]:
        """Return the ids of the apps that match `text`, and the result's space-separated surrogate keys."""
        key = f"matches:{excluded_id or 0}:{offset}:{limit}:{text}"
        query = _SearchQuery(text, excluded_id, offset, limit)
        entry, _ = await self._loader.get(self._search_source, key, query)
        return entry.body.decode().split(), entry.keys

    def _create_batched_source(self, load: Load[str], query_class: QueryClass) -> LoadSource[str]:
        admit = partial(self._limiter.acquire, query_class)
        return self._loader.create_source(load, batch_size=BATCH_SIZE, admit=admit)

    def _create_unbatched_source(
        self, load: Callable[[ArgumentT], Awaitable[CacheEntry]]
    ) -> LoadSource[ArgumentT]:
        async def load_entries(arguments: dict[str, ArgumentT]) -> dict[str, CacheEntry]:
            return {key: await load(argument) for key, argument in arguments.items()}

        return self._loader.create_source(load_entries)

    async def _acquire_page_query(self, query_class: QueryClass, offset: int) -> None:
        await self._limiter.acquire(
            query_class if offset < _DEEP_PAGE_OFFSET else QueryClass.DEEP_PAGES, 1 + offset / ROWS_PER_QUERY
        )

    async def _load_cards(self, ids_by_key: dict[str, str]) -> dict[str, CacheEntry]:
        cards = await reads.read_cards(self._db, list(ids_by_key.values()))
        if self._translations and cards:
            await self._limiter.acquire(QueryClass.APPS)
            await translate_apps(self._db, {self._translations: cards})
        bodies = {card.app_id: _encode(card) for card in cards}
        return {
            key: _build_fragment(keys.build_app_key(app_id), bodies.get(app_id))
            for key, app_id in ids_by_key.items()
        }

    async def _load_packages(self, names_by_key: dict[str, str]) -> dict[str, CacheEntry]:
        app_ids = await reads.read_ids_by_package(self._db, list(names_by_key.values()))
        return {
            key: _build_fragment(keys.build_package_key(name), app_ids.get(name, "").encode())
            for key, name in names_by_key.items()
        }

    async def _load_developers(self, names_by_key: dict[str, str]) -> dict[str, CacheEntry]:
        id_lists = await reads.read_developer_app_ids(
            self._db, list(names_by_key.values()), MAX_DEVELOPER_APPS + 1
        )
        return {
            key: CacheEntry(keys.build_developer_key(name), " ".join(app_ids).encode())
            for (key, name), app_ids in zip(names_by_key.items(), id_lists, strict=True)
        }

    async def _translate_categories(self, categories: list[StoredCategory]) -> None:
        if self._translations and categories:
            await self._limiter.acquire(QueryClass.SHELVES)
            names = await self._translations.read_category_names()
            for category in categories:
                category.name = names.get(category.category_id, category.name)

    async def _load_shelves(self, slugs_by_key: dict[str, str]) -> dict[str, CacheEntry]:
        shelves = await reads.read_shelves(self._db, list(slugs_by_key.values()))
        published_ids: set[str] = set()
        if listed_ids := {app_id for _, app_ids in shelves.values() for app_id in app_ids}:
            await self._limiter.acquire(QueryClass.SHELVES, 1 + len(listed_ids) / ROWS_PER_QUERY)
            published_ids = await reads.read_published_ids(self._db, listed_ids)
        titles = {}
        if self._translations and shelves:
            await self._limiter.acquire(QueryClass.SHELVES)
            titles = await self._translations.read_shelf_titles(shelves)
        entries = {}
        for key, slug in slugs_by_key.items():
            surrogate_keys, body = keys.build_shelf_key(slug), None
            if slug in shelves:
                title, app_ids = shelves[slug]
                surrogate_keys += f" {build_family_key('listed')}"
                body = _encode(StoredShelf(titles.get(slug, title), app_ids, set(app_ids) - published_ids))
            entries[key] = _build_fragment(surrogate_keys, body)
        return entries

    async def _load_categories(self, slugs_by_key: dict[str, str]) -> dict[str, CacheEntry]:
        categories = await reads.read_categories(self._db, list(slugs_by_key.values()))
        await self._translate_categories(categories)
        bodies = {category.slug: _encode(category) for category in categories}
        return {key: _build_fragment(keys.CATEGORIES, bodies.get(slug)) for key, slug in slugs_by_key.items()}

    async def _load_category_index(self, _: None) -> CacheEntry:
        await self._limiter.acquire(QueryClass.SHELVES)
        index = await reads.read_category_index(self._db)
        if self._translations:
            await self._translate_categories([category for category, _ in index])
            index.sort(key=lambda item: anyascii(item[0].name).lower())
        # A non-empty category depends only on the `listed` key of one sample app, which proves it non-empty.
        surrogate_keys = [keys.CATEGORIES] + [
            keys.build_listed_key(app_id) if app_id else keys.build_category_key(category.category_id)
            for category, app_id in index
        ]
        categories = [{"slug": category.slug, "name": category.name} for category, app_id in index if app_id]
        return CacheEntry(" ".join(keys.fit_keys_to_budget(surrogate_keys)), _encode(categories))

    async def _load_banners(self, _: None) -> CacheEntry:
        await self._limiter.acquire(QueryClass.SHELVES)
        return CacheEntry(keys.BANNERS, " ".join(await reads.read_banners(self._db)).encode())

    async def _load_category_app_ids(self, query: _CategoryQuery) -> CacheEntry:
        await self._acquire_page_query(QueryClass.CATEGORIES, query.offset)
        app_ids = await reads.read_category_app_ids(self._db, *query, _CATEGORY_BLOCK_SIZE + 1)
        return CacheEntry(keys.build_category_key(query.category_id), " ".join(app_ids).encode())

    async def _load_search_results(self, query: _SearchQuery) -> CacheEntry:
        query_class = QueryClass.SEARCHES if query.offset < _DEEP_PAGE_OFFSET else QueryClass.DEEP_PAGES

        async def admit(row_count: int) -> None:
            await self._limiter.acquire(query_class, 1 + row_count / ROWS_PER_QUERY)

        app_ids, surrogate_keys = await search_apps(self._db, *query, admit)
        return CacheEntry(" ".join(keys.fit_keys_to_budget(surrogate_keys)), " ".join(app_ids).encode())


def _build_fragment(surrogate_keys: str, body: bytes | None) -> CacheEntry:
    return CacheEntry(surrogate_keys, body) if body else CacheEntry(surrogate_keys, b"", 404)
