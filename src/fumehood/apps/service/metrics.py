"""Counts, in Prometheus's text format. Every label's value is one of our own words, never a client's."""

from collections import defaultdict

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BUCKETS = (0.01, 0.05, 0.25, 1, 5, 30, 120, 600, float("inf"))
FAMILIES = {
    "sandboxes": ("gauge", "Live sandboxes"),
    "sandboxes_limit": ("gauge", "The most sandboxes at once"),
    "commands": ("gauge", "Running commands"),
    "commands_limit": ("gauge", "The most commands at once"),
    "approvals_waiting": ("gauge", "Calls that wait for an answer"),
    "sandboxes_ended_total": ("counter", "Sandboxes that ended, by reason"),
    "commands_finished_total": ("counter", "Commands that ended, by status"),
    "denials_total": ("counter", "Denials in the results of commands"),
    "results_unsaved_total": ("counter", "Results that could not be stored"),
    "requests_total": ("counter", "Answered requests, by operation and status code"),
    "command_seconds": ("histogram", "Wall time of commands"),
}


class Metrics:
    def __init__(self) -> None:
        self._samples: dict[str, dict[str, float]] = {name: defaultdict(int) for name in FAMILIES}
        self.count("denials_total", 0)
        self.count("results_unsaved_total", 0)

    def count(self, name: str, amount: float = 1, suffix: str = "", **labels: object) -> None:
        pairs = ",".join(f'{key}="{value}"' for key, value in labels.items())
        self._samples[name][suffix + (pairs and f"{{{pairs}}}")] += amount

    def observe(self, name: str, value: float) -> None:
        for bound in BUCKETS:
            self.count(name, value <= bound, "_bucket", le=f"{bound:g}".replace("inf", "+Inf"))
        self.count(name, value, "_sum")
        self.count(name, 1, "_count")

    def render(self, **gauges: float) -> str:
        lines = []
        for name, (kind, words) in FAMILIES.items():
            samples = {"": gauges[name]} if kind == "gauge" else self._samples[name]
            lines += [f"# HELP fumehood_{name} {words}.", f"# TYPE fumehood_{name} {kind}"]
            lines += [f"fumehood_{name}{rest} {value}" for rest, value in samples.items()]
        return "\n".join(lines) + "\n"
