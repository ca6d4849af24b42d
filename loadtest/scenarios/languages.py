"""Store day in three languages."""

from dataclasses import replace
from functools import lru_cache, partial
from random import Random

from loadtest import machine, workloads
from loadtest.catalogue import CATEGORIES
from loadtest.drivers import MeasurementError, RequestPlan, fetch_url
from loadtest.results import CandidateSummary
from loadtest.runner import compare_candidates, require_same_content, warm_caches
from loadtest.scenarios import writes
from loadtest.scenarios.candidates import USUAL
from loadtest.scenarios.scenario import LARGE_APP_COUNT, Scenario, build_speedup_target
from loadtest.testbed import Testbed
from loadtest.workloads import LANGUAGES, add_languages
from loadtest.writers import FIRST_VERSION_CODE
from origin.catalogue.routes import PAGE_SIZE

# Approximately the apps on the category pages that store day reads.
_TRANSLATED_APP_COUNT = len(CATEGORIES) * workloads.LIST_DEPTH * PAGE_SIZE


def _prepare_databases(testbed: Testbed) -> None:
    """Give both databases the same translations, and undo the divergence of earlier scenarios' writes."""
    ((_, create_table),) = testbed.product.execute_sql("SHOW CREATE TABLE tb_app_translation")
    testbed.baselines.execute_sql(create_table.replace("CREATE TABLE", "CREATE TABLE IF NOT EXISTS"))
    ranks = range(min(_TRANSLATED_APP_COUNT, testbed.catalogue.app_count))
    ids = ",".join(str(testbed.catalogue.get_app_id(rank)) for rank in ranks)
    for group in (testbed.product, testbed.baselines):
        # This table scan also warms the buffer pool.
        group.execute_sql(
            "UPDATE tb_app SET version_code = 1, updated_at = created_at"
            f" WHERE version_code >= {FIRST_VERSION_CODE}"
        )
        for language in LANGUAGES[1:]:
            texts = ", ".join(
                f"CONCAT('{language} ', {column})" for column in ("app_name", "summary", "description")
            )
            group.execute_sql(
                "REPLACE INTO tb_app_translation (app_id, language, app_name, summary, description)"
                f" SELECT app_id, '{language}', {texts} FROM tb_app WHERE app_id IN ({ids})"
            )


def measure_store_day_languages(testbed: Testbed) -> list[CandidateSummary]:
    with testbed.override_languages(LANGUAGES):
        _prepare_databases(testbed)
        return _compare_stacks(testbed)


def _count_origin_requests(testbed: Testbed) -> dict[str, float]:
    counts = testbed.baselines.get_upstream_counts()
    return {"origin": counts["redis"] + counts["mysql"]}


def _compare_stacks(testbed: Testbed) -> list[CandidateSummary]:
    workload = writes.StoreDay(testbed)
    candidates = [workload.add_writes(*stack) for stack in writes.build_stack_pairs(testbed)]
    list_paths, app_paths = workload.list_paths, workload.app_paths
    warmed_paths = add_languages([*list_paths, *app_paths[: writes.WARMED_APPS // len(LANGUAGES)]])[::-1]
    # The usual stack's tiers are derived from its query count, but a translated app takes two queries.
    candidates[1] = replace(candidates[1], get_tier_counts=partial(_count_origin_requests, testbed))
    shelfedge, usual = candidates
    # Shelfedge indexes the translations while the usual stack is warmed.
    testbed.product.pin_to_cores(*machine.CORES)
    testbed.baselines.purge_all()
    warm_caches(usual, warmed_paths)
    testbed.product.wait_until_indexed()
    testbed.product.cancel_index_scan()
    testbed.product.purge_all()
    translated_path = add_languages(app_paths[:1])[1]
    if f'"appName":"{LANGUAGES[1]} '.encode() not in fetch_url(shelfedge.url, translated_path).body:
        raise MeasurementError(f"{translated_path} is not translated")
    require_same_content(candidates, add_languages([*list_paths[::10], *app_paths[:: len(app_paths) // 20]]))
    warm_caches(shelfedge, warmed_paths)

    @lru_cache(1)
    def generate_traffic(round_index: int) -> RequestPlan:
        random = Random(f"languages {round_index}")
        count = int(writes.READS_PER_SECOND * testbed.plan.seconds)
        paths = workloads.generate_store_day(list_paths, app_paths, count, seed=round_index)
        return RequestPlan([random.choice(add_languages([path])) for path in paths])

    return compare_candidates(testbed, candidates, generate_traffic)


STORE_DAY = Scenario(
    "store-day-languages",
    "Store day in three languages",
    measure_store_day_languages,
    (build_speedup_target(USUAL, 2),),
    LARGE_APP_COUNT,
)
