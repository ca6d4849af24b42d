"""Applies translations to the results of public reads, with a fallback for each field."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from origin.catalogue.model import App, Card
from shelfedge.mysql.pool import Database, Row, format_placeholders
from shelfedge.protocol.languages import LanguageMatcher, list_fallback_tags


class TranslationReader:
    """Reads translations for one non-default `language`. Each read is one query."""

    def __init__(self, db: Database, matcher: LanguageMatcher, language: str) -> None:
        self._db = db
        self._matcher = matcher
        self.language = language
        self._fallback_tags = list_fallback_tags(language)
        self.like_pattern = f"{self._fallback_tags[-1]}%"

    def apply_rows(self, apps: Sequence[Card], rows: Iterable[Row]) -> None:
        """Translate `apps` in place. Rows of other apps and languages are ignored."""
        apps_by_id = {int(app.app_id): app for app in apps}
        for app_id, _, *texts in self._sort_rows(row for row in rows if row[0] in apps_by_id):
            for field, text in zip(("app_name", "summary", "description", "category"), texts, strict=True):
                if text and text.strip():
                    setattr(apps_by_id[app_id], field, text)

    async def read_shelf_titles(self, slugs: Collection[str]) -> dict[str, str]:
        rows = await self._db.fetch(
            "SELECT slug, language, title FROM tb_shelf_translation"
            f" WHERE slug IN ({format_placeholders(len(slugs))}) AND language LIKE %s",
            [*slugs, self.like_pattern],
        )
        return {slug: title for slug, _, title in self._sort_rows(rows) if title and title.strip()}

    async def read_category_names(self) -> dict[int, str]:
        rows = await self._db.fetch(
            "SELECT category_id, language, name FROM tb_category_translation WHERE language LIKE %s",
            [self.like_pattern],
        )
        return {category_id: name for category_id, _, name in self._sort_rows(rows) if name and name.strip()}

    def _sort_rows(self, rows: Iterable[Row]) -> list[Row]:
        """Return the `rows` whose language tag (column 1) applies, in ascending priority.

        For de-AT, the order is: any other tag that maps to de-AT, then de, then de-AT.
        """
        tags = self._fallback_tags
        ranked_rows = [
            ((tags.index(tag) if tag in tags else len(tags), tag), row)
            for row in rows
            if (tag := row[1].lower()) in tags or self._matcher.match_tag(tag) == self.language
        ]
        return [row for _, row in sorted(ranked_rows, key=lambda item: item[0], reverse=True)]


async def translate_apps(db: Database, apps_by_reader: Mapping[TranslationReader, Sequence[Card]]) -> None:
    """Translate each reader's apps in place, with one query for all languages.

    Each list must be non-empty, and the apps must be either all Card or all App instances.
    """
    condition = " OR ".join(
        f"app_id IN ({','.join(str(int(app.app_id)) for app in apps)}) AND language LIKE %s"
        for apps in apps_by_reader.values()
    )
    description_sql = "description" if isinstance(next(iter(apps_by_reader.values()))[0], App) else "NULL"
    rows = await db.fetch(
        f"SELECT app_id, language, app_name, summary, {description_sql}, NULL FROM tb_app_translation"
        f" WHERE {condition} UNION ALL SELECT app_id, language, NULL, NULL, NULL, name"
        f" FROM tb_app JOIN tb_category_translation USING (category_id) WHERE {condition}",
        [reader.like_pattern for reader in apps_by_reader] * 2,
    )
    for reader, apps in apps_by_reader.items():
        reader.apply_rows(apps, rows)
