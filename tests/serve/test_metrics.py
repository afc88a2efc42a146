"""Who sees namespaces' names on the metrics port."""

import http.client

from afterpod.runtime import health, metrics
from afterpod.runtime.settings import Address
from afterpod.sources.outcome_recorder import FINISHED
from support.product import free_port


def test_only_a_caller_with_the_token_sees_names(tmp_path):
    port = free_port()
    (tmp_path / "token").write_text("let-me-in\n")
    health.serve(health.HealthSettings(Address("127.0.0.1", port), tmp_path / "token"))

    def get(path, token="", source="127.0.0.6"):
        connection = http.client.HTTPConnection("127.0.0.1", port, source_address=(source, 0))
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
        with connection.getresponse() as response:
            return response.read().decode()

    parts = ["namespace merger", "the watch of pods/merger", "notify slack for merger-*"]
    for part in parts:
        metrics.failing(part, "cannot write the folder of merger")
    FINISHED.labels("merger", "summed", "", "").inc(2)
    FINISHED.labels("other", "summed", "", "").inc(3)
    try:
        for path in ("/metrics", "/healthz", "/healthz?format=json"):
            assert "merger" in get(path, "let-me-in")
            assert "merger" not in get(path) + get(path, "wrong")
        public = get("/metrics", source="127.0.0.1")
        assert "merger" not in public
        assert 'workloads_total{blame="",cause="summed",retryable=""} 5.0' in public
        assert 'afterpod_failing{part="the watch of pods"} 1.0' in public
        assert "merger" in get("/healthz", source="127.0.0.1")  # as `doctor` asks
    finally:
        for part in parts:
            metrics.working(part)
