"""`history.jsonl`: each start, stage, changed setting and rollback of a job."""

import bisect
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

from maester.config import Config
from maester.config.loading import flattened
from maester.errors import UserError
from maester.files import pop_format_version, read_text, write_text, writing
from maester.job.folder import JobFolder

FORMAT_VERSION = 1
Event = dict[str, Any]

_NOT_COMPARED: tuple[str, ...] = ("dump_dir", "job_name", "gradient_accumulation_steps")
_NOT_COMPARED += ("dataset.bos_token", "dataset.eos_token")  # A resume only fills these in.


@dataclass(frozen=True)
class Period:
    """The steps from one start or stage to the next."""

    step: int
    """Its first."""
    stage: int
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    """Of its data."""
    is_inferred: bool
    """It came before the job had a history, and has the last settings of that time."""


class History:
    """A restart or a rollback repeats steps, and so ends the periods that had them."""

    def __init__(self, job: JobFolder, events: list[Event] | None = None):
        """Without `events`, those of its file."""
        self._job = job
        self.events: list[Event] = []
        self.periods: list[Period] = []
        self.skips: dict[int, int] = {}
        """Before each of these steps, that many tokens of the data are left out."""
        self.rewarms: dict[int, float] = {}
        """After each of these steps the job was extended, and its rate climbed from that share."""
        self._state: dict[str, Any] = {}
        for event in events or []:
            self._follow(event)
        is_read = events is None and job.history.exists()
        lines = read_text(job.history).split("\n") if is_read else []
        for number, text in enumerate(lines):
            try:
                if text.strip():
                    pop_format_version(event := json.loads(text), FORMAT_VERSION, job.history)
                    self._follow(event)
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
                raise UserError(
                    f"{job.history}, line {number + 1}, is damaged. Restore the file. Without it, "
                    "the job forgets its earlier settings, and the data that it is to skip."
                ) from None

    def period_of(self, step: int) -> Period | None:
        """The last goes on without end."""
        at = bisect.bisect(self.periods, step, key=lambda each: each.step)
        return self.periods[at - 1] if at else None

    @property
    def boundaries(self) -> list[int]:
        """The steps after which another stage began."""
        return [b.step - 1 for a, b in pairwise(self.periods) if a.stage != b.stage]

    @property
    def rollbacks(self) -> list[Event]:
        return [each for each in self.events if each["event"] == "rollback"]

    @property
    def open_rollback(self) -> Event | None:
        """The last, if the job has not started since."""
        return self.events[-1] if self.events[-1:] == self.rollbacks[-1:] != [] else None

    def record_start(
        self,
        step: int,
        stage: int,
        config: Config,
        fingerprints: dict[str, str],
        ranks: int | None,
        of_the_stage: set[str],
        skips: dict[int, int],
        rewarm_share: float | None,
    ) -> None:
        """Without `ranks`, the job has only crossed into the stage, which sets those settings.
        A branch begins with the `skips` of its trunk."""
        self._infer_the_past()
        events: list[Event] = []
        before, settings = self.period_of(step), _settings_of(config)
        is_new = stage != (before.stage if before else 0)
        state = {"stage": stage, "settings": settings, "fingerprints": fingerprints}
        news = {key: each for key, each in state.items() if self._state.get(key) != each}
        if ranks:
            news |= {} if skips == self.skips else {"skips": skips}
            news |= {} if rewarm_share is None else {"rewarm_share": rewarm_share}
            events.append({"event": "start", "step": step, "ranks": ranks, **news})
        if is_new:
            events.append(
                {"event": "stage", "step": step, **({} if ranks else news), "stage": stage}
            )
        for name, old, new in _changes(before.settings if before else settings, settings):
            by = "stage" if is_new and (not ranks or _is_among(name, of_the_stage)) else "hand"
            change = {"setting": name, "old": old, "new": new, "by": by}
            events.append({"event": "change", "step": step, **change})
        self._append(events)

    def record_rollback(self, step: int, skip_steps: int, skip_tokens: int, reached: int) -> None:
        skip = {"skip_steps": skip_steps, "skip_tokens": skip_tokens, "reached": reached}
        self._append([{"event": "rollback", "step": step, **skip}])

    def as_trained(self) -> tuple["History", int]:
        """Without the rollbacks since the last start. Also gives the last step that it had run."""
        self._infer_the_past()
        undone = list(takewhile(lambda each: each["event"] == "rollback", reversed(self.events)))
        before = History(self._job, self.events[: len(self.events) - len(undone)])
        return before, max([self._job.last_step(), *(each["reached"] for each in undone)])

    def _infer_the_past(self) -> None:
        """Of a job that has run without a history."""
        if not self.events and self._job.saved_steps() and (config := self._job.saved_config()):
            state = {"stage": 0, "settings": _settings_of(config), "fingerprints": {}}
            self._append([{"event": "start", "step": 1, "is_inferred": True, **state}])

    def _append(self, events: list[Event]) -> None:
        """All or none of them."""
        for event in events:
            self._follow(event | {"time": round(time.time())})
        lines = (json.dumps({"format_version": FORMAT_VERSION, **each}) for each in self.events)
        with writing(self._job.history):
            write_text(self._job.history, "".join(f"{line}\n" for line in lines))

    def _follow(self, event: Event) -> None:
        self.events.append(event)
        step = int(event["step"])
        if event["event"] in ("start", "stage"):
            self._state |= {
                x: event[x] for x in ("stage", "settings", "fingerprints") if x in event
            }
            period = Period(step, **self._state, is_inferred=event.get("is_inferred", False))
            self.periods = [*(each for each in self.periods if each.step < step), period]
            self.rewarms = {at: share for at, share in self.rewarms.items() if at < step - 1}
            if "rewarm_share" in event:
                self.rewarms[step - 1] = float(event["rewarm_share"])
            if "skips" in event:
                self.skips = {int(at): int(tokens) for at, tokens in event["skips"].items()}
        elif event["event"] == "rollback":
            self.periods = [each for each in self.periods if each.step <= step]
            earlier = {at: tokens for at, tokens in self.skips.items() if at <= step}
            self.skips = earlier | {step + 1: int(event["skip_tokens"])}


def _settings_of(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude={"stages"})


def _changes(before: dict[str, Any], after: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """A setting that an earlier release did not have has not been changed."""
    old, new = flattened(before), flattened({x: after[x] for x in after if x in before})
    for name in dict.fromkeys([*new, *old]):
        if name not in _NOT_COMPARED and old.get(name) != new.get(name):
            yield name, old.get(name), new.get(name)


def _is_among(name: str, names: set[str]) -> bool:
    return any(f"{name}.".startswith(f"{each}.") for each in names)
