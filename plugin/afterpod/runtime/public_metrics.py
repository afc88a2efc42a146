"""The metrics as a caller without credentials sees them: with no team's name."""

import re
from collections.abc import Iterator

from prometheus_client import REGISTRY, Metric
from prometheus_client.registry import Collector

# The values of these labels begin with what they are, and can go on with whose it is, as in
# `namespace team-a` or `pods/team-a`.
_LABELS_WITH_NAMES = ("part", "watch", "destination")
_KIND = re.compile(r"(?:the watch of (?:the node's )?|notify )?[^\s/]*")


def without_names(value: str) -> str:
    return match[0] if (match := _KIND.match(value)) else ""


class PublicMetrics(Collector):
    """Merges the series that differ only in a name: counters by sum, and gauges by maximum."""

    def collect(self) -> Iterator[Metric]:
        for metric in REGISTRY.collect():
            merged: dict[tuple[str, tuple[tuple[str, str], ...]], list[float]] = {}
            for sample in metric.samples:
                labels = tuple(
                    (name, without_names(value) if name in _LABELS_WITH_NAMES else value)
                    for name, value in sample.labels.items()
                    if name != "namespace"
                )
                merged.setdefault((sample.name, labels), []).append(sample.value)
            public = Metric(metric.name, metric.documentation, metric.type)
            for (name, labels), values in merged.items():
                value = sum(values) if name.endswith("_total") else max(values)
                public.add_sample(name, dict(labels), value)
            yield public
