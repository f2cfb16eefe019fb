"""What the service counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"nlt_{name}", about, labels, registry=self.registry)

        self.seconds = Histogram(
            "nlt_request_seconds", "Time to answer, with queueing", ["route"], registry=self.registry
        )
        self.waiting = Gauge("nlt_requests_in_progress", "Requests running or queued", registry=self.registry)
        self.requests = counter("requests", "Requests answered", "route", "status")
        self.sources = counter("selections", "Selections, by who answered", "source")
        self.tools = counter("tools_selected", "Times that a tool was selected", "tool")
        self.offered = counter("tools_offered", "Tools in the gateway's requests")
        self.kept = counter("tools_kept", "Those that narrowing kept, or in shadow mode would have")
        self.saved = counter("tokens_saved", "Estimated tokens of those that it dropped, or would have")
        self.whole = counter("requests_not_narrowed", "Requests with tools that went on whole, as selection failed")
        self.calls = counter("shadow_calls", "Tool calls that the upstream made in shadow mode")
        self.missed = counter("shadow_missed_calls", "Those of a tool that narrowing would have dropped")
