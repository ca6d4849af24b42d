"""Builds each route's page. JSON pages concatenate their apps' encoded cards without re-encoding."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from copy import copy
from functools import partial

import msgspec

from origin.cache.entry import CacheEntry
from origin.cache.id_filter import IdFilter
from origin.cache.loader import CacheTier, LoadSource, TieredLoader
from origin.cache.query_limiter import QueryClass, QueryLimiter
from origin.catalogue import keys, reads, routes
from origin.catalogue.localization import TranslationReader, translate_apps
from origin.catalogue.model import App, Category, Page, Shelf
from origin.catalogue.request_target import RequestTarget, add_language, remove_language
from origin.settings import StoreSettings
from origin.web import assets, lists, openapi, sitemaps
from origin.web.fragments import BATCH_SIZE, FragmentLoader
from origin.web.html import StorefrontRenderer
from origin.web.lists import ListPage, decode_cards
from shelfedge.common.errors import ProblemError
from shelfedge.common.media_types import HTML, JSON, PROBLEM
from shelfedge.mysql.pool import Database
from shelfedge.protocol.keys import ALL_KEY
from shelfedge.protocol.routes import Route

_encode = msgspec.json.Encoder().encode
_UNAVAILABLE = "The store is temporarily unavailable."
_FAILED = "The request failed."
_APP_NOT_FOUND = "There is no such app."


class PageLoader:
    """A page's cache key is its canonical path and query.

    The default language's PageLoader delegates to one instance for each other language.
    """

    def __init__(
        self,
        store: StoreSettings,
        loader: TieredLoader,
        db: Database,
        limiter: QueryLimiter,
        id_filter: IdFilter | None = None,
        translations: TranslationReader | None = None,
    ) -> None:
        self.languages = matcher = store.language_matcher
        self._translations = translations
        self._language = translations.language if translations else ""
        self._loaders_by_language = {self._language: self}
        if matcher and not translations:
            self._loaders_by_language |= {
                language: PageLoader(
                    store, loader, db, limiter, id_filter, TranslationReader(db, matcher, language)
                )
                for language in matcher.languages[1:]
            }
        self._limiter = limiter
        self._sitemaps = sitemaps.SitemapBuilder(store.public_url, loader, db, limiter)
        self.fragments = FragmentLoader(loader, db, limiter, translations)
        self._home_shelves = list(dict.fromkeys(store.home_shelves))
        self._loader = loader
        self._db = db
        self._filter_ids: Callable[[list[str]], list[str]] = id_filter.filter_ids if id_filter else list
        self._storefront = StorefrontRenderer(store, self._language)

        self._app_not_found_responses = {
            route: self.render_error(route, ProblemError(404, _APP_NOT_FOUND))
            for route in (routes.APP, routes.APP_HTML)
        }

        def create_page_source(
            build: Callable[[RequestTarget], Awaitable[CacheEntry]], *, use_redis: bool = True
        ) -> LoadSource[RequestTarget]:
            async def load(targets: dict[str, RequestTarget]) -> dict[str, CacheEntry]:
                return {key: await build(target) for key, target in targets.items()}

            return loader.create_source(load, use_redis=use_redis)

        def create_app_source(route: Route) -> LoadSource[RequestTarget]:
            return loader.create_source(
                partial(self._load_app_pages, route),
                batch_size=BATCH_SIZE,
                admit=partial(limiter.acquire, QueryClass.APPS),
            )

        self.sources: dict[Route, LoadSource[RequestTarget]] = {
            routes.HOME: create_page_source(self._build_home_json),
            routes.HOME_HTML: create_page_source(self._build_home_html),
            **dict.fromkeys([routes.SHELF, routes.SHELF_HTML], create_page_source(self._build_shelf_page)),
            **dict.fromkeys(
                [routes.CATEGORY, routes.CATEGORY_HTML], create_page_source(self._build_category_page)
            ),
            **dict.fromkeys([routes.SEARCH, routes.SEARCH_HTML], create_page_source(self._build_search_page)),
            routes.CATEGORIES: create_page_source(self._build_categories_page),
            routes.APP: create_app_source(routes.APP),
            routes.APP_HTML: create_app_source(routes.APP_HTML),
            routes.PACKAGE: loader.create_source(
                self._load_package_pages,
                batch_size=BATCH_SIZE,
                admit=partial(limiter.acquire, QueryClass.PACKAGES),
            ),
            routes.OPENAPI: create_page_source(self._build_openapi_page, use_redis=False),
            routes.ASSET: create_page_source(self._build_asset_page, use_redis=False),
            routes.ROBOTS: create_page_source(self._build_robots_page, use_redis=False),
            **dict.fromkeys(
                [routes.SITEMAP_INDEX, routes.SITEMAP],
                create_page_source(self._build_sitemap_page, use_redis=False),
            ),
        }
        # Misses in all languages share a batch, and so its queries.
        for pages in self._loaders_by_language.values():
            pages.sources |= {
                route: self.sources[route] for route in (routes.APP, routes.APP_HTML, routes.PACKAGE)
            }

    def get_loaders_by_language(self) -> "dict[str, PageLoader]":
        return self._loaders_by_language

    def get(self, target: RequestTarget) -> Awaitable[tuple[CacheEntry, CacheTier]]:
        """Return the page for `target`. Pages of unknown app ids are not cached, to avoid evictions."""
        if target.language != self._language:
            return self._loaders_by_language[target.language].get(target)
        if target.route is routes.UPDATES:
            raise ProblemError(405, "This route takes only POST.")
        if target.route is routes.BATCH:
            return self._get_batch_page(target)
        if target.route in self._app_not_found_responses and not self._filter_ids([target.name]):
            return self._build_unknown_app_page(target)
        return self._loader.get(self.sources[target.route], target.canonical, target)

    async def _build_unknown_app_page(self, target: RequestTarget) -> tuple[CacheEntry, CacheTier]:
        return _build_page_entry(
            target.canonical,
            *self._app_not_found_responses[target.route],
            [keys.build_app_key(target.name)],
            404,
        ), CacheTier.LOCAL

    def render_error(
        self, route: Route | None, problem: ProblemError, language: str = ""
    ) -> tuple[str, bytes]:
        """Return the media type and body of the error response for `problem` on `route`."""
        if language not in ("", self._language):
            return self._loaders_by_language[language].render_error(route, problem)
        if problem.status >= 500:
            # The detail may name MySQL or another internal component, so only the log has it.
            problem = ProblemError(problem.status, _UNAVAILABLE if problem.status == 503 else _FAILED)
        if route and route.media == HTML:
            return HTML, self._storefront.render_error(problem.status, problem.detail)
        return PROBLEM, problem.encode_body()

    def _build_not_found_page(
        self, target: RequestTarget, detail: str, surrogate_keys: Iterable[str]
    ) -> CacheEntry:
        media, body = self.render_error(target.route, ProblemError(404, detail), target.language)
        return _build_page_entry(target.canonical, media, body, surrogate_keys, 404)

    async def _translate_apps(
        self, targets: Iterable[RequestTarget], apps_by_name: Mapping[str, App], query_class: QueryClass
    ) -> dict[str, dict[str, App]]:
        """Return the app of each of `targets` that has one, by language and canonical URL."""
        apps_by_language: defaultdict[str, dict[str, App]] = defaultdict(dict)
        for target in targets:
            if app := apps_by_name.get(target.name):
                apps_by_language[target.language][target.canonical] = copy(app)
        if apps_by_reader := {
            reader: list(apps.values())
            for language, apps in apps_by_language.items()
            if (reader := self._loaders_by_language[language]._translations)
        }:
            await self._limiter.acquire(query_class)
            await translate_apps(self._db, apps_by_reader)
        return apps_by_language

    async def _load_app_pages(self, route: Route, targets: dict[str, RequestTarget]) -> dict[str, CacheEntry]:
        app_ids = {target.name for target in targets.values()}
        rows = await reads.read_apps(self._db, app_ids, partial(self._limiter.acquire, QueryClass.APPS))
        apps_by_id = {app.app_id: app for app, _ in rows}
        apps_by_language = await self._translate_apps(targets.values(), apps_by_id, QueryClass.APPS)
        pages = {
            key: self._build_not_found_page(target, _APP_NOT_FOUND, [keys.build_app_key(target.name)])
            for key, target in targets.items()
            if target.name not in apps_by_id
        }
        for language, apps in apps_by_language.items():
            if route.media == HTML:
                category_slugs = {app.app_id: slug for app, slug in rows}
                pages |= await self._loaders_by_language[language]._render_apps(apps, category_slugs)
            else:
                for key, app in apps.items():
                    pages[key] = _build_page_entry(key, JSON, _encode(app), [keys.build_app_key(app.app_id)])
        return pages

    async def _render_apps(
        self, apps_by_key: dict[str, App], category_slugs: dict[str, str | None]
    ) -> dict[str, CacheEntry]:
        related_apps = await lists.get_related_apps(self.fragments, list(apps_by_key.values()))
        pages = {}
        for key, app in apps_by_key.items():
            cards, related_keys = related_apps.get(app.app_id, ([], []))
            body = self._storefront.render_app(app, category_slugs[app.app_id], cards)
            pages[key] = _build_page_entry(key, HTML, body, [keys.build_app_key(app.app_id), *related_keys])
        return pages

    async def _load_package_pages(self, targets: dict[str, RequestTarget]) -> dict[str, CacheEntry]:
        names = list({target.name for target in targets.values()})
        admit = partial(self._limiter.acquire, QueryClass.PACKAGES)
        apps_by_name = {
            app.package_name or "": app for app in await reads.read_apps_by_package(self._db, names, admit)
        }
        apps_by_language = await self._translate_apps(targets.values(), apps_by_name, QueryClass.PACKAGES)
        pages = {}
        for key, target in targets.items():
            surrogate_keys = [keys.build_package_key(target.name)]
            if app := apps_by_language.get(target.language, {}).get(key):
                surrogate_keys.append(keys.build_app_key(app.app_id))
                pages[key] = _build_page_entry(key, JSON, _encode(app), surrogate_keys)
            else:
                pages[key] = self._build_not_found_page(target, _APP_NOT_FOUND, surrogate_keys)
        return pages

    async def _get_batch_page(self, target: RequestTarget) -> tuple[CacheEntry, CacheTier]:
        """Return a batch page. Batches rarely repeat, so cache it only locally, if all cards hit locally."""
        loader = self._loader
        if page := loader.local.get(target.canonical):
            return page, CacheTier.LOCAL
        stamp = loader.index.position
        app_ids = (
            target.ids
            if target.ids is not None
            else await self.fragments.get_ids_by_package(target.packages or [])
        )
        cards, tier = await self.fragments.get_card_entries(app_ids, self._filter_ids)
        card_bodies = [card.body for card in cards if card and card.body]
        surrogate_keys = [*map(keys.build_package_key, target.packages or ()), keys.join_app_keys(app_ids)]
        page = _build_page_entry(
            target.canonical, JSON, b'{"apps":[%b]}' % b",".join(card_bodies), surrogate_keys
        )
        page.stamp = stamp
        if tier is CacheTier.LOCAL and app_ids:
            loader.local.put({target.canonical: page})
        return page, tier

    async def _build_home_json(self, target: RequestTarget) -> CacheEntry:
        previews, surrogate_keys = await lists.get_shelf_previews(self.fragments, self._home_shelves)
        rows = [
            {"slug": slug, "title": title, "apps": msgspec.Raw(apps)}
            for slug, (title, apps) in previews.items()
        ]
        return _build_page_entry(
            target.canonical, JSON, _encode({"shelves": rows}), dict.fromkeys(surrogate_keys)
        )

    async def _build_home_html(self, target: RequestTarget) -> CacheEntry:
        banners = await self.fragments.get_banner_slugs()
        previews, surrogate_keys = await lists.get_shelf_previews(
            self.fragments, list(dict.fromkeys(self._home_shelves + banners))
        )
        shelves = {slug: Shelf(slug, title, decode_cards(apps)) for slug, (title, apps) in previews.items()}
        index = await self.fragments.get_category_index()
        body = self._storefront.render_home(
            [shelves[slug] for slug in self._home_shelves if slug in shelves],
            msgspec.json.decode(index.body, type=list[Category]),
            [shelves[slug] for slug in banners if slug in shelves],
        )
        return _build_page_entry(
            target.canonical, HTML, body, dict.fromkeys([*surrogate_keys, keys.BANNERS, *index.keys.split()])
        )

    async def _build_categories_page(self, target: RequestTarget) -> CacheEntry:
        index = await self.fragments.get_category_index()
        return _build_page_entry(
            target.canonical, JSON, b'{"categories":%b}' % index.body, index.keys.split()
        )

    async def _build_shelf_page(self, target: RequestTarget) -> CacheEntry:
        if listing := await lists.get_shelf_listing(self.fragments, target.name, target.page):
            return await self._build_list_page(
                target, listing, partial(self._storefront.render_listing, shelf=target.name)
            )
        return self._build_not_found_page(
            target, "There is no such shelf.", [keys.build_shelf_key(target.name)]
        )

    async def _build_category_page(self, target: RequestTarget) -> CacheEntry:
        if listing := await lists.get_category_listing(self.fragments, target.name, target.page):
            return await self._build_list_page(target, listing, self._storefront.render_listing)
        return self._build_not_found_page(target, "There is no such category.", [keys.CATEGORIES])

    async def _build_search_page(self, target: RequestTarget) -> CacheEntry:
        listing = await lists.get_search_listing(self.fragments, target.name, target.page)
        return await self._build_list_page(target, listing, self._storefront.render_search)

    async def _build_list_page(
        self, target: RequestTarget, listing: ListPage, render: Callable[..., bytes]
    ) -> CacheEntry:
        apps = b"[%b]" % b",".join(await self.fragments.get_cards(listing.ids))
        next_url = target.format_page_url(target.page + 1) if listing.has_next else None
        if target.route.media == JSON:
            next_url = next_url and add_language(next_url, target.language)
            body = b'{"apps":%b,"page":%d,"next":%b}' % (apps, target.page, _encode(next_url))
        else:
            previous_url = target.format_page_url(target.page - 1) if target.page > 1 else None
            page = Page(decode_cards(apps), target.page, next_url)
            body = render(listing.title, page, previous_url, url=remove_language(target.canonical))
        return _build_page_entry(
            target.canonical,
            target.route.media,
            body,
            [*listing.surrogate_keys, keys.join_app_keys(listing.ids)],
        )

    async def _build_openapi_page(self, target: RequestTarget) -> CacheEntry:
        return _build_page_entry(target.canonical, JSON, _encode(openapi.build_public_document()), [])

    async def _build_robots_page(self, target: RequestTarget) -> CacheEntry:
        return _build_page_entry(target.canonical, target.route.media, self._sitemaps.render_robots(), [])

    async def _build_sitemap_page(self, target: RequestTarget) -> CacheEntry:
        surrogate_keys, is_index = [sitemaps.SURROGATE_KEY], target.route is routes.SITEMAP_INDEX
        if body := await (
            self._sitemaps.render_index() if is_index else self._sitemaps.render_sitemap(target.page)
        ):
            return _build_page_entry(target.canonical, target.route.media, body, surrogate_keys)
        return self._build_not_found_page(target, "There is no such file.", surrogate_keys)

    async def _build_asset_page(self, target: RequestTarget) -> CacheEntry:
        if asset := assets.get_asset(target.name):
            return _build_page_entry(target.canonical, *asset, [])
        return self._build_not_found_page(target, "There is no such file.", [])


def _build_page_entry(
    canonical: str, media: str, body: bytes, surrogate_keys: Iterable[str], status: int = 200
) -> CacheEntry:
    # Remove the language from the URL key, so that purging a URL invalidates it in every language.
    url_key = keys.build_url_key(remove_language(canonical))
    joined_keys = " ".join([*filter(None, surrogate_keys), url_key, ALL_KEY])
    if len(joined_keys) >= keys.BYTE_BUDGET:
        joined_keys = " ".join(keys.fit_keys_to_budget(joined_keys.split()))
    return CacheEntry(joined_keys, body, status, media)
