"""A scaling ladder: a sweep's finished runs of several sizes, and what they say of a larger one."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from maester.config import Config
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.monitor.metrics_file import read_lines
from maester.monitor.scaling_law import CONFIDENCE, FEWEST_SIZES, Prediction, ScalingLaw
from maester.urls import absolute

PARTS = 10
"""Runs of any length are compared by their mean training loss in each of this many equal parts."""
_SAME_COMPUTE = 1.1
"""Runs within this factor count as one size, as tokens are rounded up to whole batches."""
_PER_SEED_SETTINGS = {"seed", "job_name", "dump_dir", "checkpoint_mirror"}
"""Runs that differ only in these are seeds of one experiment."""


@dataclass(frozen=True)
class Run:
    """Describes a job by its size, and by the losses that it has logged so far."""

    config: Config
    tokens: int
    """It trains on this many in all."""
    flops_per_token: float
    training_losses: list[tuple[int, float]] = field(default_factory=list)
    """These are pairs of the tokens so far and the loss."""
    validation: dict[str, float] = field(default_factory=dict)
    """This has each source's loss at the last step, once the job has got there."""

    @classmethod
    def read(cls, config: Config, tokens: int | None, flops_per_token: float) -> "Run":
        """Reads the job's metrics. Without `tokens`, it must have finished."""
        losses = []
        validation: dict[str, float] = {}
        reached = 0
        for line in read_lines(JobFolder.of(config).metrics):
            reached = line.get("tokens", reached)
            if line.get("loss") is not None:
                losses.append((reached, line["loss"]))
            validation = {
                key.removeprefix("eval/").removesuffix("/loss"): value
                for key, value in line.items()
                if key.startswith("eval/") and key.endswith("/loss") and value is not None
            }
        tokens = tokens or reached
        return cls(config, tokens, flops_per_token, losses, validation if reached >= tokens else {})

    @property
    def flops(self) -> float:
        return self.tokens * self.flops_per_token

    @cached_property
    def curve(self) -> dict[int, float]:
        """Returns the mean training loss in each of the parts 1 to `PARTS` that has ended."""
        reached = max((tokens for tokens, _ in self.training_losses), default=0)
        by_part = defaultdict(list)
        for tokens, loss in self.training_losses:
            part = -(-tokens * PARTS // self.tokens)
            if part * self.tokens <= reached * PARTS:
                by_part[part].append(loss)
        return {part: statistics.fmean(losses) for part, losses in by_part.items()}

    def final_loss(self, sources: Sequence[str]) -> float | None:
        """Returns the mean over those validation sources, or else the last part's training loss."""
        if not sources:
            return self.curve.get(PARTS)
        if self.validation.keys() >= {*sources}:
            return statistics.fmean(self.validation[name] for name in sources)
        return None


@dataclass(frozen=True)
class Ladder:
    runs: list[Run]
    """Of the settings that were tried at each compute, these are all seeds of the best."""
    sources: list[str]
    """All runs have validated on these."""
    law: ScalingLaw

    @classmethod
    def of(cls, finished: Sequence[Run]) -> "Ladder":
        """Fits the finished runs. Raises a `UserError` if they are not a ladder."""
        names = [run.validation.keys() for run in finished if run.validation]
        sources = sorted(set.intersection(*map(set, names))) if names else []
        by_size: dict[float, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
        size = 0.0
        for run in sorted(finished, key=lambda run: run.flops):
            if run.final_loss(sources) is not None:
                size = size if run.flops <= _SAME_COMPUTE * size else run.flops
                settings = json.dumps(
                    run.config.model_dump(mode="json", exclude=_PER_SEED_SETTINGS)
                )
                by_size[size][settings].append(run)
        if len(by_size) < FEWEST_SIZES:
            raise UserError(
                f"A prediction needs finished runs of {FEWEST_SIZES} different computes, and there "
                f"are {len(by_size)}. Add [[sweep.points]], or wait for them to finish."
            )
        if len({run.config.tokenizer_name for run in finished}) > 1:
            raise UserError("The runs have different tokenizers, so their losses do not compare.")

        def losses_of(runs: list[Run]) -> list[float]:
            return [run.final_loss(sources) or 0.0 for run in runs]

        best = [
            run
            for _, tried in sorted(by_size.items())
            for run in min(tried.values(), key=lambda seeds: statistics.fmean(losses_of(seeds)))
        ]
        return cls(best, sources, ScalingLaw.fit([run.flops for run in best], losses_of(best)))

    @property
    def measure(self) -> str:
        """Says what the law is a fit of."""
        if not self.sources:
            return "the training loss in the last tenth of a run"
        return f"the final loss on {' and '.join(self.sources)}"

    def predicted_curve(self, target: Run) -> dict[int, Prediction]:
        """Predicts the target's `curve`, with a law for each part that every run has logged."""
        flops = [run.flops for run in self.runs]
        return {
            part: ScalingLaw.fit(flops, [run.curve[part] for run in self.runs]).predict(
                target.flops
            )
            for part in range(2, PARTS + 1)  # The first part mostly tells when a run has logged.
            if all(part in run.curve for run in self.runs)
        }

    def summary(self, target: Run | None) -> list[str]:
        """Returns sentences about the fit, and about any run that it is to predict."""
        fit = f"A fit to {len(self.runs)} runs gives {self.measure} as {self.law}."
        if target is None:
            return [fit]
        loss, low, high = self.law.predict(target.flops)
        lines = [
            fit,
            f"{target.config.job_name} takes {target.flops:.3g} FLOPs, which is "
            f"{target.flops / self.runs[-1].flops:,.1f} times the largest run's. Its predicted "
            f"loss is {loss:.4f}, with a {CONFIDENCE:.0%} interval from {low:.4f} to {high:.4f}.",
        ]
        if (actual := target.final_loss(self.sources)) is not None:
            lines.append(f"It has ended at {actual:.4f}, or {actual / loss - 1:+.1%}.")
        elif parts := (predicted := self.predicted_curve(target)).keys() & target.curve.keys():
            part = max(parts)
            loss, low, high = predicted[part]
            lines.append(
                f"From {(part - 1) / PARTS:.0%} to {part / PARTS:.0%} of its tokens its training "
                f"loss was {target.curve[part]:.4f}. The ladder predicts {loss:.4f} there, from "
                f"{low:.4f} to {high:.4f}."
            )
        if unlike := self._differences(target):
            lines.append(
                f"It differs from the ladder in {', '.join(unlike)}, which the interval does not "
                "allow for."
            )
        return lines

    def _differences(self, target: Run) -> list[str]:
        """Names what the target does unlike every run of the ladder, and that moves the loss."""
        traits = [_traits(run.config) for run in self.runs]
        unlike = [
            name
            for name, value in _traits(target.config).items()
            if all(value != each[name] for each in traits)
        ]
        lengths = [run.tokens / run.flops_per_token for run in self.runs]
        if not min(lengths) / 2 <= target.tokens / target.flops_per_token <= 2 * max(lengths):
            unlike.append("its tokens for its size")
        return unlike


def _traits(config: Config) -> dict[str, object]:
    plain = ("model_name", "seq_len", "scheduler", "document_masking")
    return {name: getattr(config, name) for name in plain} | {
        "tokenizer_name": absolute(config.tokenizer_name),
        "dataset.data_dirs": list(map(absolute, config.dataset.data_dirs)),
    }
