"""What the server records for Prometheus, and the id by which a request is found in the logs."""

import re
import uuid
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from nlt_dspy.gateway.bill import Bill


def request_id(*given: str) -> str:
    """The first of these that can be sent in a header, or else a new one."""
    return next((key for key in given if re.fullmatch(r"[!-~]{1,200}", key)), None) or uuid.uuid4().hex


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="nlt", registry=registry)
        self.seconds = Histogram("nlt_request_seconds", "Time to answer, with queueing", ["route"], registry=registry)
        self.waiting = Gauge("nlt_requests_in_progress", "Requests running or queued", registry=registry)
        self.program = Info("nlt_program", "The hash of the program that is being served", registry=registry)
        self.reload_failed = Gauge("nlt_reload_failed", "1 while a new program cannot be loaded", registry=registry)
        self.requests = counter("requests", "Requests answered", ["route", "status"])
        self.sources = counter("selections", "Selections, by who answered", ["source"])
        self.tools = counter("tools_selected", "Times that a tool was selected", ["tool"])
        self.offered = counter("tools_offered", "Tools in the gateway's requests")
        self.kept = counter("tools_kept", "Those that the plan sent, or in shadow mode would have")
        self.searches = counter("search_rounds", "Further requests to the upstream, after a search for tools")
        self.whole = counter("requests_not_narrowed", "Requests that went on whole, as reading or planning failed")
        self.resent = counter("requests_resent", "Requests that the upstream refused, and that were sent another way")
        self.calls = counter("shadow_calls", "Tool calls that the upstream made in shadow mode")
        self.missed = counter("shadow_missed_calls", "Those of a tool that the model would have had to search for")
        self._with = counter("bill_with_gateway", "The price of the input with the plan, in fresh tokens")
        self._without = counter("bill_without_gateway", "The price of the input with whole lists, in fresh tokens")
        self._saved = Gauge("nlt_tokens_saved_total", "The difference of the bills, which may fall", registry=registry)

    def add_bill(self, bill: Bill) -> None:
        self._with.inc(max(bill.with_gateway, 0))
        self._without.inc(max(bill.without, 0))
        self._saved.inc(bill.saved)
