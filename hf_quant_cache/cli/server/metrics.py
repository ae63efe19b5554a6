"""`/metrics`. The model's process has the numbers, so all API processes give the same."""

from collections.abc import Iterator

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .protocol import Measures

_MEANINGS = {
    "cache_bytes": "Memory that the KV cache's pages take.",
    "store_memory_bytes": "Memory that stored prompts take.",
    "store_disk_bytes": "Disk space that stored prompts take.",
    "prompt_tokens": "Tokens of the prompts that were answered.",
    "reused_tokens": "Tokens of those prompts that were not read again.",
    "generated_tokens": "Tokens of answers.",
    "fused_calls": "Attention calls that were answered from the codes.",
    "dequantized_calls": "Attention calls that built a float copy of the history.",
}


class _Snapshot(Collector):
    def __init__(self, measures: Measures) -> None:
        self._measures = measures

    def collect(self) -> Iterator[Metric]:
        for name, value in self._measures._asdict().items():
            family = GaugeMetricFamily if name.endswith("_bytes") else CounterMetricFamily
            yield family(f"hf_quant_cache_{name}", _MEANINGS[name], value)


def reply_with(measures: Measures) -> Response:
    return Response(generate_latest(_Snapshot(measures)), media_type=CONTENT_TYPE_LATEST)
