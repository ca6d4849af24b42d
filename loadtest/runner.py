"""Runs candidates in alternating rounds on the same cores, and validates the comparison."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from loadtest import drivers, machine
from loadtest.drivers import MeasurementError, RequestPlan
from loadtest.results import RATE, CandidateSummary, RoundSample, RunPlan, summarize_samples
from loadtest.server_group import ServerGroup
from loadtest.testbed import Testbed
from loadtest.writers import WriteCounts

SHELFEDGE = "Shelfedge"
# The minimum fraction of requests that a candidate's `expected_tier` must serve.
MIN_TIER_SHARE = 0.97
_SETTLE_SECONDS = 0.25
_WARMUP_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Candidate:
    """A system under test. `front_tier` serves the requests that `get_tier_counts` does not count."""

    name: str
    server_group: ServerGroup
    url: str
    front_tier: str
    get_tier_counts: Callable[[], Mapping[str, float]]
    headers: Mapping[str, str] = field(default_factory=dict)
    # The tier that must serve the requests.
    expected_tier: str | None = None
    before_round: Callable[[], object] = lambda: None
    # Takes the round index, and runs background writes during that round.
    start_writes: Callable[[int], AbstractContextManager[WriteCounts]] = lambda _: nullcontext(WriteCounts())
    # Overrides the scenario's traffic.
    traffic: RequestPlan | None = None


def require_same_content(candidates: Sequence[Candidate], paths: Sequence[str]) -> None:
    """Raise MeasurementError unless all candidates return the same body and encoding for `paths`."""
    first, *others = candidates
    for path in paths:
        expected = drivers.fetch_url(first.url, path, first.headers)
        for other in others:
            response = drivers.fetch_url(other.url, path, other.headers)
            if response.body != expected.body:
                raise MeasurementError(
                    f"{other.name} and {first.name} return different bodies for {path[:80]}"
                )
            if response.headers["Content-Encoding"] != expected.headers["Content-Encoding"]:
                raise MeasurementError(f"Only one of {other.name} and {first.name} compresses {path[:80]}")


def require_tier(figure: CandidateSummary, tier: str) -> None:
    if (share := figure.tiers.get(tier, 0)) < MIN_TIER_SHARE:
        raise MeasurementError(f"{figure.name} served only {share:.0%} from {tier}: {figure.tiers}")


def warm_caches(candidate: Candidate, paths: Sequence[str]) -> None:
    """Request each of `paths` once, with the servers on all cores."""
    candidate.server_group.pin_to_cores(*machine.CORES)
    # wrk skips the first line, and does not wait for the last few.
    traffic = RequestPlan([paths[0], *paths, *[paths[-1]] * 2 * RequestPlan.connections], once=True)
    if errors := drivers.generate_load(
        candidate.url, traffic, _WARMUP_TIMEOUT_SECONDS, candidate.headers
    ).errors:
        raise MeasurementError(f"{candidate.name} failed {errors} requests while warming up")


def compute_tier_shares(counts: Mapping[str, float], front_tier: str, requests: int) -> dict[str, float]:
    upstream_counts = {tier: max(count, 0) for tier, count in counts.items() if tier != front_tier}
    total = max(requests, sum(upstream_counts.values()))
    return {
        tier: count / total
        for tier, count in ({front_tier: total - sum(upstream_counts.values())} | upstream_counts).items()
    }


def _get_generator_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _count_queries(candidate: Candidate) -> int:
    """Exclude SET statements: Shelfedge sends one as a guard in the same packet as each query."""
    return candidate.server_group.get_mysql_counter("Questions") - candidate.server_group.get_mysql_counter(
        "Com_set_option"
    )


def measure_round(
    testbed: Testbed, candidate: Candidate, traffic: RequestPlan, round_index: int
) -> RoundSample:
    server_group = candidate.server_group
    with testbed.isolate_group(server_group):
        candidate.before_round()
        counts, queries, cpu = (
            candidate.get_tier_counts(),
            _count_queries(candidate),
            server_group.get_cpu_seconds(),
        )
        generator_seconds = _get_generator_cpu_seconds()
        with candidate.start_writes(round_index) as write_counts:
            load = drivers.generate_load(
                candidate.url, candidate.traffic or traffic, testbed.plan.seconds, candidate.headers
            )
        generator_seconds = _get_generator_cpu_seconds() - generator_seconds
        cpu, queries = server_group.get_cpu_seconds() - cpu, _count_queries(candidate) - queries
        # Let in-flight requests finish. Varnish also counts a connection's requests only once it is idle.
        time.sleep(_SETTLE_SECONDS)
        counts = {tier: count - counts[tier] for tier, count in candidate.get_tier_counts().items()}
    if not load.requests:
        raise MeasurementError(f"{candidate.name} completed no requests")
    return RoundSample(
        value=load.rate,
        p50_ms=load.p50_ms,
        p99_ms=load.p99_ms,
        cpu_us={role: 1e6 * seconds / load.requests for role, seconds in cpu.items()},
        tiers=compute_tier_shares(counts, candidate.front_tier, load.requests + write_counts.checked),
        queries=queries / load.requests,
        generator_busy=generator_seconds / load.seconds,
        errors=load.errors + write_counts.errors,
        checked=write_counts.checked,
        stale=write_counts.stale,
    )


def schedule_rounds(names: Sequence[str], rounds: int) -> Iterator[tuple[int, str]]:
    """Yield (round index, name). Odd rounds are reversed, to cancel drift in the machine's speed."""
    for round_index in range(rounds):
        for name in reversed(names) if round_index % 2 else names:
            yield round_index, name


def run_rounds(
    plan: RunPlan, unit: str, runs: Mapping[str, Callable[[int], RoundSample]]
) -> list[CandidateSummary]:
    """Call each of `runs` with every round index, and summarize its samples."""
    samples: dict[str, list[RoundSample]] = {name: [] for name in runs}
    for round_index, name in schedule_rounds(list(runs), plan.rounds):
        samples[name].append(runs[name](round_index))
    return [summarize_samples(name, unit, round_samples) for name, round_samples in samples.items()]


def compare_candidates(
    testbed: Testbed,
    candidates: Sequence[Candidate],
    traffic: RequestPlan | Callable[[int], RequestPlan],
    unit: str = RATE,
) -> list[CandidateSummary]:
    def run_round(candidate: Candidate, round_index: int) -> RoundSample:
        return measure_round(
            testbed,
            candidate,
            traffic if isinstance(traffic, RequestPlan) else traffic(round_index),
            round_index,
        )

    figures = run_rounds(
        testbed.plan, unit, {candidate.name: partial(run_round, candidate) for candidate in candidates}
    )
    for candidate, figure in zip(candidates, figures, strict=True):
        if candidate.expected_tier:
            require_tier(figure, candidate.expected_tier)
    return figures


def compare_cache_hits(
    testbed: Testbed, candidates: Sequence[Candidate], traffic: RequestPlan
) -> list[CandidateSummary]:
    """Compare `candidates` on one page that all of them have cached."""
    require_same_content(candidates, traffic.lines)
    for candidate in candidates:
        drivers.generate_load(candidate.url, replace(traffic, http2=False), 0.2, candidate.headers)
    return compare_candidates(testbed, candidates, traffic)
