import asyncio
import json
import re
from importlib.resources import files
from urllib.parse import quote

import pytest
from babel.messages import pofile

from origin.cache.guarded_database import GuardedDatabase
from origin.catalogue import request_target, routes
from origin.settings import StoreSettings
from origin.web.reader import open_reader
from shelfedge.protocol.languages import LanguageMatcher

APP = {
    "appName": "Chess",
    "packageName": "org.chess",
    "summary": "Play",
    "description": "Long",
    "category": "Games",
    "developer": "Studio",
    "translations": {
        "de": {"appName": "Schach", "summary": "Spielen"},
        "de-AT": {"summary": "Spün"},
        "zh-CN": {"appName": "象棋"},
    },
}


@pytest.fixture(scope="module")
def store(start_module_stack):
    config = (
        'popularity.warm_rate = 0\nstore.languages = ["en", "de", "de-AT", "zh-Hans"]\n'
        'store.public_url = "https://apps.example"'
    )
    stack = start_module_stack("--empty", config=config)
    stack.call_admin("PUT", "/v1/apps/1", APP)
    return stack


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("DE_at", "de"),
        ("den", "en"),
        ("pt", "pt-BR"),
        ("pt-pt", "pt-PT"),
        ("zh-CN", "zh-Hans"),
        ("zh-HK", "zh-Hant"),
        ("zh-Hans-HK", "zh-Hans"),
        ("zh", "zh-Hans"),
        ("de\n", "en"),
    ],
)
def test_tag_maps_to_the_closest_language(tag, expected):
    assert LanguageMatcher(["en", "de", "pt-BR", "pt-PT", "zh-Hant", "zh-Hans"]).match_tag(tag) == expected


@pytest.mark.parametrize("languages", [("en", "en"), ("de_DE",), ("EN",), ('de"',), ("",)])
def test_invalid_languages_are_rejected(languages):
    with pytest.raises(ValueError, match="languages: "):
        StoreSettings(languages=languages)


def test_every_catalogue_translates_every_message_with_its_placeholders():
    package = files("origin.web")
    sources = "".join(file.read_text() for file in (package / "templates").iterdir())
    message_ids = {match[1] for match in re.findall(r"""gettext\((["'])(.*?)\1""", sources)}
    assert len(message_ids) > 40
    for file in (package / "messages").iterdir():
        with file.open("rb") as stream:
            catalogue = pofile.read_po(stream)
        for message_id in message_ids:
            text = str(catalogue[message_id].string)
            assert text, message_id
            assert re.findall("{.*?}", text) == re.findall("{.*?}", message_id), message_id


@pytest.mark.parametrize(
    ("tag", "language", "expected"),
    [
        ("de-AT", "de-AT", ("Schach", "Spün", "Long")),
        ("de-ch", "de", ("Schach", "Spielen", "Long")),
        ("zh", "zh-Hans", ("象棋", "Play", "Long")),
        ("fr", "en", ("Chess", "Play", "Long")),
    ],
)
def test_each_field_falls_back(store, tag, language, expected):
    for path in (f"/v1/apps/1?lang={tag}", f"/v1/packages/org.chess?x=1&lang={tag}&lang=de"):
        for response in store.get_from_all_edges(path):
            app = response.json()
            assert (app["appName"], app["summary"], app["description"]) == expected
            assert response.headers["Content-Language"] == language
    for path in ("/v1/apps?ids=1&", "/v1/categories/games?", "/v1/search?q=chess&"):
        (card,) = store.get(f"{path}lang={tag}").json()["apps"]
        assert (card["appName"], card["summary"]) == expected[:2]


@pytest.mark.parametrize("path", ["/v1/apps/1?", "/v1/categories/games?page=1&"])
def test_unknown_tags_share_the_cached_objects_of_known_ones(store, path):
    store.call_admin("POST", "/v1/purge", {"all": True})
    for tags in (["x?lang=de", "", "en", "fr", "%00", "de%2DAT", "a" * 300], ["de-CH", "de", "DE_de-1996"]):
        expected_body = store.get(f"{path}lang={tags[0]}").body
        assert (b"Schach" in expected_body) == ("de" in tags)
        for tag in tags[1:]:
            for base, tier in ((store["http"], "nginx"), (store["varnish"][0], "varnish")):
                response = store.get(f"{path}lang={tag}", at=base)
                assert (response.body, response.cache_status) == (expected_body, f"{tier}; hit"), tag


@pytest.mark.parametrize(
    ("path", "accept_language", "location"),
    [
        ("/", "de-DE,de;q=0.9,en;q=0.8", "/?lang=de"),
        ("/search?q=a&utm=1", "fr, zh-CN;q=0.5", "/search?q=a&utm=1&lang=zh-Hans"),
        ("/apps/1", "en;q=0.5, de-AT", "/apps/1?lang=de-AT"),
        ("/", "en-US,en;q=0.9,de;q=0.8", None),
        ("/", "de;q=0, fr, den, *", None),
        ("/?lang=en", "de", None),
        ("/v1/home", "de", None),
    ],
)
def test_html_redirects_to_the_preferred_language(store, path, accept_language, location):
    store.get(path)
    for response in store.get_from_all_edges(path, {"Accept-Language": accept_language}):
        assert (response.status, response.headers["Location"]) == (302 if location else 200, location)
        assert (response.headers["Cache-Control"] == "no-store") == bool(location)


def test_page_keeps_its_language_in_every_link(store):
    for path in ("/?", "/apps/1?", "/categories/games?page=2&", "/apps/2?", "/search?page=0&"):
        page = store.get(f"{path}lang=de").text
        links = re.findall(r'<a [^>]*href="(/[^"]*)"', page.partition("<footer>")[0])
        assert '<html lang="de">' in page
        assert "Kategorien" in page
        assert links
        assert all("lang=de" in link for link in links)
    assert 'hreflang="de" href="https://apps.example/apps/1?lang=de"' in store.get("/apps/1").text


def test_url_purge_and_explain_cover_languages(store):
    for _ in range(2):
        store.get("/v1/apps/1?lang=de")

    def get_states(path):
        explanation = store.call_admin("GET", f"/v1/explain?url={quote(path)}").json()
        assert "No tier is stale" in explanation["verdict"]
        return [(copy["tier"], copy["state"]) for copy in explanation["copies"] if copy["tier"] == "nginx"]

    assert ("nginx", "fresh") in get_states("/v1/apps/1?lang=de")
    assert get_states("/v1/apps/1?lang=de-CH") == get_states("/v1/apps/1?lang=de")
    # nginx caches this URL separately.
    assert set(get_states("/v1/apps/1?lang=de&unused=1")) == {("nginx", "empty")}
    store.call_admin("POST", "/v1/purge", {"urls": ["/v1/apps/1"]})
    assert store.get("/v1/apps/1?lang=de").cache_status.startswith("origin; fwd=miss")


def test_sitemap_pages_list_each_published_app_once(store, monkeypatch):
    apps = [{"appId": 7**n, "appName": "x", "published": n != 3} for n in range(1, 8)]
    store.call_admin("POST", "/v1/apps", {"apps": apps})
    monkeypatch.setattr(routes, "SITEMAP_SIZE", 3)

    def parse_paths(text):
        return re.findall("<loc>https://apps.example(.*?)</loc>", text)

    async def read_sitemaps():
        async with open_reader(store.config.get_origin_settings(), 10**6, local_mb=1, redis=False) as reader:

            async def read_paths(path):
                entry, _ = await reader.read_page(request_target.parse_target(path))
                return parse_paths(entry.body.decode())

            return [await read_paths(path) for path in await read_paths("/sitemap.xml")]

    expected = ["/", *(f"/apps/{7**n}" for n in range(8) if n != 3)]
    assert asyncio.run(read_sitemaps()) == [expected[:4], expected[4:7], expected[7:]]
    response = store.get("/sitemap-apps.xml")
    assert (parse_paths(response.text), response.headers["Cache-Control"]) == (expected, "no-cache")
    assert store.get("/sitemap-apps.xml?page=2").status == 404
    assert "Sitemap: https://apps.example/sitemap.xml" in store.get("/robots.txt").text


@pytest.mark.parametrize("prefix", ["/v1/apps/", "/v1/packages/"])
def test_concurrent_misses_in_all_languages_share_two_queries(store, monkeypatch, prefix):
    translations = {"de": {"appName": "Dame"}, "zh-Hans": {"appName": "跳棋"}}
    app_id = store.generate_id()
    store.call_admin("PUT", "/v1/apps/1", APP)
    store.call_admin(
        "PUT",
        f"/v1/apps/{app_id}",
        {"appName": "Draughts", "packageName": f"org.a{app_id}", "translations": translations},
    )
    chess, draughts = ("1", app_id) if prefix == "/v1/apps/" else ("org.chess", f"org.a{app_id}")
    expected = {
        f"{chess}": ("Chess", "Play"),
        f"{chess}?lang=de": ("Schach", "Spielen"),
        f"{chess}?lang=de-AT": ("Schach", "Spün"),
        f"{draughts}?lang=de-AT": ("Dame", None),
        f"{draughts}?lang=zh-Hans": ("跳棋", None),
        "404?lang=de": (None, None),
    }
    queries, fetch = [], GuardedDatabase.fetch
    monkeypatch.setattr(
        GuardedDatabase, "fetch", lambda db, sql, *args: queries.append(sql) or fetch(db, sql, *args)
    )

    async def read_pages():
        async with open_reader(store.config.get_origin_settings(), 10**6, local_mb=1, redis=False) as reader:
            await reader.follower.catch_up(None)
            targets = [
                request_target.parse_target(prefix + name, reader.pages.languages) for name in expected
            ]
            return [
                json.loads(entry.body) for entry, _ in await asyncio.gather(*map(reader.pages.get, targets))
            ]

    assert [(page.get("appName"), page.get("summary")) for page in asyncio.run(read_pages())] == [
        *expected.values()
    ]
    assert sum("tb_app" in sql for sql in queries) == 2
