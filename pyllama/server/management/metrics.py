"""GET /metrics for Prometheus: llama-server's series under its names, and pyllama's own."""

from collections.abc import Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from pyllama.engine.status import WAIT_BOUNDS, Status, Totals, Waits
from pyllama.server.http.wire import Response
from pyllama.server.service import Call

# Colons in names are legal in this version of the format, and dashboards for llama-server rely on them.
_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


async def metrics(call: Call) -> Response:
    return Response(200, _HEADERS, generate_latest(_Snapshot(call.model.engine.status())))


class _Snapshot(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        from pyllama.hardware.usage import machine_usage, process_usage  # importing psutil would delay the start

        status, totals = self._status, self._status.totals
        process, machine = process_usage(), machine_usage()
        counters = {
            "llamacpp:prompt_tokens_total": ("Prompt tokens computed, without cached ones", totals.prompt_tokens),
            "llamacpp:prompt_seconds_total": ("Time in steps that read prompts", totals.prompt_seconds),
            "llamacpp:tokens_predicted_total": ("Tokens generated", totals.generated_tokens),
            "llamacpp:tokens_predicted_seconds_total": ("Time in steps that wrote replies", totals.generated_seconds),
            "llamacpp:n_decode_total": ("Steps", totals.steps),
            "pyllama:cached_tokens_total": ("Prompt tokens taken from the cache", totals.cached_tokens),
            "pyllama:read_ahead_tokens_total": ("Tokens computed while idle, for a next turn", status.computed_ahead),
            "pyllama:requests_total": ("Requests that ran and ended", totals.queue.counts[-1]),
            "pyllama:cache_hits_total": ("Those of the requests that reused any token", totals.cache_hits),
            "pyllama:preemptions_total": ("Times that a request gave way for lack of KV pages", status.preemptions),
            "pyllama:drafted_tokens_total": ("Tokens guessed by speculation", totals.drafted_tokens),
            "pyllama:accepted_tokens_total": ("Guesses that were right", totals.accepted_tokens),
            "process_cpu_seconds_total": ("CPU time of this process, spinning workers included", process.cpu_seconds),
        }
        reading = _ratio(totals.prompt_tokens, totals.prompt_seconds)
        # A reply's first token comes out of its prompt's last step.
        writing = _ratio(totals.generated_tokens - totals.first_tokens, totals.generated_seconds)
        gauges = {
            # A counter to llama-server, but the client library would add _total to the name of one.
            "llamacpp:n_tokens_max": ("The longest sequence so far", totals.longest_sequence),
            "llamacpp:prompt_tokens_seconds": ("Prompt tokens a second, since the start", reading),
            "llamacpp:predicted_tokens_seconds": ("Generated tokens a second, since the start", writing),
            "llamacpp:requests_processing": ("Requests running", sum(slot.running for slot in status.slots)),
            "llamacpp:requests_deferred": ("Requests waiting", status.waiting),
            "llamacpp:n_busy_slots_per_decode": ("Mean requests a step", _ratio(totals.sequence_steps, totals.steps)),
            "pyllama:kv_running_bytes": ("KV memory that running requests use", status.running_bytes),
            "pyllama:kv_cache_bytes": ("KV memory kept beyond the running requests", status.cache_bytes),
            "pyllama:kv_cache_limit_bytes": ("The limit on the KV memory that is kept", status.cache_limit),
            "pyllama:kv_disk_bytes": ("The size of the disk cache", status.disk_bytes),
            "pyllama:kv_disk_limit_bytes": ("The limit on the disk cache", status.disk_limit),
            "process_resident_memory_bytes": ("This process's memory, mapped files included", process.resident),
            "pyllama:machine_available_bytes": ("The machine's free and reclaimable memory", machine.available),
            "pyllama:machine_load": ("The machine's load average over a minute", machine.load),
        }
        for kind, series in ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges)):
            yield from (kind(name, meaning, value) for name, (meaning, value) in series.items())
        yield _reuse(totals)
        yield _histogram("pyllama:queue_seconds", "From a request's arrival until it runs", totals.queue)
        yield _histogram("pyllama:first_token_seconds", "From arrival to the first token", totals.first_token)


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0


def _reuse(totals: Totals) -> Metric:
    series = CounterMetricFamily("pyllama:reused_tokens_total", "Cached tokens by their source", labels=["source"])
    series.add_metric(["memory"], totals.memory_tokens)
    series.add_metric(["disk"], totals.disk_tokens)
    series.add_metric(["read_ahead"], totals.read_ahead_tokens)
    return series


def _histogram(name: str, meaning: str, waits: Waits) -> Metric:
    bounds = [*map(str, WAIT_BOUNDS[:-1]), "+Inf"]
    return HistogramMetricFamily(name, meaning, list(zip(bounds, waits.counts, strict=True)), waits.seconds)
