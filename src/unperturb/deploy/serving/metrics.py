"""What a server tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_PICTURES = (1, 2, 4, 8, 16, 32, 64)


class Metrics:
    def __init__(self) -> None:
        self.registry = ours = CollectorRegistry()
        ProcessCollector(registry=ours)
        self.seconds = Histogram(
            "unperturb_request_seconds",
            "The time from a request's headers to its answer.",
            ("route", "status"),
            buckets=_SECONDS,
            registry=ours,
        )
        self.under_way = Gauge(
            "unperturb_requests_under_way", "The requests that count against --queue.", registry=ours
        )
        self.waiting = Gauge("unperturb_queue_length", "The pictures that wait for the models.", registry=ours)
        self.batch_size = Histogram(
            "unperturb_batch_size", "The pictures in each batch.", buckets=_PICTURES, registry=ours
        )
        self.screened = Counter("unperturb_screened_images", "The pictures that a gate has scored.", registry=ours)
        self.flagged = Counter("unperturb_flagged_images", "The pictures that a gate has flagged.", registry=ours)
