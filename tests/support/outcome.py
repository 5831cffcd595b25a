"""What a run did, read from its events."""

from fleethealth.schemas.event_json import as_json

OUT = {"draining", "remediating", "validating", "quarantined"}
HELD = {"suspect", "cordoned"}


class Outcome:
    def __init__(self, events):
        self.events = [event if isinstance(event, dict) else as_json(event) for event in events]
        self.moves = self.of("transition")
        self.states = {}
        for move in self.moves:
            assert move["from"] == self.states.get(move["host"], "healthy"), move
            self.states[move["host"]] = move["to"]

    def of(self, event_type, **fields):
        return [e for e in self.events if e["type"] == event_type and all(e.get(k) == v for k, v in fields.items())]

    def named(self, event_type, **fields):
        return [f"{e['rule']} {e['subject']}" for e in self.of(event_type, **{"shadow": None} | fields)]

    @property
    def verdicts(self):
        return self.named("verdict")

    @property
    def withdrawn(self):
        return self.named("withdrawal")

    @property
    def touched(self):
        return sorted(self.states)

    @property
    def drained_at(self):
        return {move["host"]: move["ts"] for move in self.of("transition", to="draining")}

    @property
    def not_healthy(self):
        return {host: state for host, state in self.states.items() if state != "healthy"}

    def path(self, host):
        return [(move["ts"], move["to"]) for move in self.of("transition", host=host)]

    def rungs(self, host):
        return [move["action"] for move in self.of("transition", host=host, to="remediating")]

    def peak(self, states, cluster=None):
        now = most = 0
        for move in self.moves:
            if cluster in (None, move["cluster"]):
                now += (move["to"] in states) - (move["from"] in states)
                most = max(most, now)
        return most

    @property
    def most_drains_in_an_hour(self):
        times_ms = [round(move["ts"] * 1000) for move in self.of("transition", to="draining")]
        return max((sum(start <= at < start + 3_600_000 for at in times_ms) for start in times_ms), default=0)
