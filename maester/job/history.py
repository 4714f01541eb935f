"""Keeps `history.jsonl`, which has each start, stage, changed setting and rollback of a job."""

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

_NOT_COMPARED = (
    *("dump_dir", "job_name", "gradient_accumulation_steps"),
    *("dataset.bos_token", "dataset.eos_token"),  # A resume only fills these in.
)


@dataclass(frozen=True)
class Period:
    """Describes the steps from one start or stage to the next, which all have the same settings."""

    step: int
    """This is the period's first step."""
    stage: int
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    """These identify the files of each data source."""
    is_inferred: bool
    """The period came before the job had a history, and has the last settings of that time."""


class History:
    """Replays a job's events to find the settings with which each of its steps was trained.

    A restart or a rollback repeats steps, and so ends the periods that had them.
    """

    def __init__(self, job: JobFolder, events: list[Event] | None = None):
        """Reads the job's file, unless `events` are given in its place."""
        self._job = job
        self.events: list[Event] = []
        self.periods: list[Period] = []
        self.skips: dict[int, int] = {}
        """This maps a step to the number of tokens of the data that are left out before it."""
        self.rewarms: dict[int, float] = {}
        """This maps a step after which the job was extended to the share of the peak learning rate
        from which it warmed up again."""
        self._state: dict[str, Any] = {}
        for event in events or []:
            self._follow(event)
        if events is None and job.history.exists():
            self._read_file()

    def _read_file(self) -> None:
        path = self._job.history
        for number, text in enumerate(read_text(path).split("\n"), start=1):
            try:
                if text.strip():
                    event = json.loads(text)
                    pop_format_version(event, FORMAT_VERSION, path)
                    self._follow(event)
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
                raise UserError(
                    f"{path}, line {number}, is damaged. Restore the file. Without it, "
                    "the job forgets its earlier settings, and the data that it is to skip."
                ) from None

    def period_of(self, step: int) -> Period | None:
        """Returns the period that has this step. The last period goes on without end."""
        at = bisect.bisect(self.periods, step, key=lambda each: each.step)
        return self.periods[at - 1] if at else None

    @property
    def boundaries(self) -> list[int]:
        """Returns the steps after which another stage began."""
        pairs = pairwise(self.periods)
        return [later.step - 1 for earlier, later in pairs if earlier.stage != later.stage]

    @property
    def rollbacks(self) -> list[Event]:
        return [each for each in self.events if each["event"] == "rollback"]

    @property
    def open_rollback(self) -> Event | None:
        """Returns the last rollback, if the job has not started since."""
        if self.events and self.events[-1]["event"] == "rollback":
            return self.events[-1]
        return None

    def record_start(
        self,
        step: int,
        stage: int,
        config: Config,
        fingerprints: dict[str, str],
        ranks: int | None,
        device: str | None,
        set_by_stage: set[str],
        skips: dict[int, int],
        rewarm_share: float | None,
    ) -> None:
        """Records that the job goes on at `step`, and each setting that has changed.

        `ranks` and rank 0's `device` are None if the job has only run into its next stage.
        `set_by_stage` names the settings that the newly begun stages set, and other changes count
        as made by hand. A branch begins with the `skips` of its trunk.
        """
        self._infer_the_past()
        events: list[Event] = []
        before = self.period_of(step)
        settings = _settings_of(config)
        is_new_stage = stage != (before.stage if before else 0)
        # An event only has what differs from the events before it.
        state = {"stage": stage, "settings": settings, "fingerprints": fingerprints}
        news: Event = {key: value for key, value in state.items() if self._state.get(key) != value}
        if ranks:
            if skips != self.skips:
                news["skips"] = skips
            if rewarm_share is not None:
                news["rewarm_share"] = rewarm_share
            events.append(
                {"event": "start", "step": step, "ranks": ranks, "device": device, **news}
            )
        if is_new_stage:
            unrecorded = {} if ranks else news
            events.append({"event": "stage", "step": step, **unrecorded, "stage": stage})
        for name, old, new in _changes(before.settings if before else settings, settings):
            is_by_stage = is_new_stage and (not ranks or _is_among(name, set_by_stage))
            by = "stage" if is_by_stage else "hand"
            change = {"setting": name, "old": old, "new": new, "by": by}
            events.append({"event": "change", "step": step, **change})
        self._append(events)

    def record_rollback(self, step: int, skip_steps: int, skip_tokens: int, reached: int) -> None:
        skip = {"skip_steps": skip_steps, "skip_tokens": skip_tokens, "reached": reached}
        self._append([{"event": "rollback", "step": step, **skip}])

    def as_trained(self) -> tuple["History", int]:
        """Returns the history before any rollbacks since the last start, and the last step run."""
        self._infer_the_past()
        undone = list(takewhile(lambda each: each["event"] == "rollback", reversed(self.events)))
        before = History(self._job, self.events[: len(self.events) - len(undone)])
        return before, max([self._job.last_step(), *(each["reached"] for each in undone)])

    def _infer_the_past(self) -> None:
        """Gives a job that has run without a history a first event, from its stored config."""
        if not self.events and self._job.saved_steps() and (config := self._job.saved_config()):
            state = {"stage": 0, "settings": _settings_of(config), "fingerprints": {}}
            self._append([{"event": "start", "step": 1, "is_inferred": True, **state}])

    def _append(self, events: list[Event]) -> None:
        """Adds the events and rewrites the file, so that a kill leaves all or none of them."""
        for event in events:
            self._follow(event | {"time": round(time.time())})
        lines = (json.dumps({"format_version": FORMAT_VERSION, **each}) for each in self.events)
        with writing(self._job.history):
            write_text(self._job.history, "".join(f"{line}\n" for line in lines))

    def _follow(self, event: Event) -> None:
        """Adds an event, and updates the periods, skips and rewarms by it."""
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
    """Yields each changed setting's dotted name, with its old and its new value.

    A setting that an earlier release did not have does not count as changed.
    """
    old = flattened(before)
    new = flattened({name: value for name, value in after.items() if name in before})
    for name in dict.fromkeys([*new, *old]):
        if name not in _NOT_COMPARED and old.get(name) != new.get(name):
            yield name, old.get(name), new.get(name)


def _is_among(name: str, names: set[str]) -> bool:
    """Says whether a dotted name is one of `names`, or an entry within one of them."""
    return any(f"{name}.".startswith(f"{each}.") for each in names)
