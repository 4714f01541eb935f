"""Each source's share of the samples: by its size or its weight, and within `max_epochs`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from maester.data.spec import DataSpec
from maester.data.text.chunks import Cursor
from maester.data.text.source import Source
from maester.data.text.survey import estimated_tokens
from maester.errors import UserError

_SLICES_FOR_A_GLANCE = 8
_SLACK = 1.02
"""A lane's mix is only close to the shares, so a cap may be passed by this factor."""


@dataclass(frozen=True)
class Mix:
    """Holds the sources' weights, and what they follow from."""

    weights: list[float]
    sizes: list[float]
    """These are the sources' tokens. One that only the log needs is rough, or 0 if unknown."""
    sizes_decide: bool = False
    """The weights follow from the sizes, which a saved position then keeps."""
    follows_sizes: bool = True
    """This says whether sources without weights are mixed by size. A position without this key was
    saved by a job that gives them equal shares."""

    @property
    def shares(self) -> list[float]:
        return [each / sum(self.weights) for each in self.weights]

    def saved_of(self, source: int) -> dict[str, float]:
        if not self.sizes_decide:
            return {}
        return {"tokens": self.sizes[source], "share": self.shares[source]}


def mix_of(sources: Sequence[Source], spec: DataSpec, saved: dict[str, Any]) -> Mix:
    """Decides the sources' weights. `saved` is the position that the job goes on from, if any."""
    settings = spec.settings
    begun = {entry["fingerprint"]: entry for entry in saved.get("sources", [])}
    follows_sizes = saved.get("shares_follow_sizes", not begun)
    by_size = follows_sizes and settings.dataset_weights is None and len(sources) > 1
    sizes_decide = by_size or settings.max_epochs is not None
    before = [begun.get(each.fingerprint, {}) for each in sources]
    sizes = [
        entry.get("tokens") or (_size if sizes_decide else _rough_size)(source, spec)
        for source, entry in zip(sources, before, strict=True)
    ]
    weights = settings.dataset_weights or (sizes if by_size else [1.0] * len(sources))
    mix = Mix(weights, sizes, sizes_decide, follows_sizes)
    if settings.max_epochs is None:
        return mix
    read = [sum(Cursor(*x).tokens for x in entry.get("cursors", {}).values()) for entry in before]
    names = [source.name for source in sources]
    return within_caps(mix, spec, names, read, [entry.get("share") for entry in before])


def within_caps(
    mix: Mix, spec: DataSpec, names: list[str], read: list[int], old_shares: Sequence[float | None]
) -> Mix:
    """Returns the mix that keeps to `max_epochs`, or refuses a run that cannot.

    The job has `read` so many tokens of each source, at its old share.
    """
    caps, sizes, weights = spec.settings.max_epochs, mix.sizes, mix.weights
    assert caps
    epochs = caps * (len(sizes) // len(caps))
    most = [
        cap * size if weight else 0.0
        for cap, size, weight in zip(epochs, sizes, weights, strict=True)
    ]
    tokens, left = run_tokens(mix, spec)
    if sum(most) * _SLACK < tokens:
        raise UserError(
            f"The run takes {tokens:,.0f} tokens, and with dataset.max_epochs its sources give "
            f"about {sum(most):,.0f}. Shorten the run, add data, or raise dataset.max_epochs."
        )
    mix = replace(mix, weights=capped(weights, [each / (tokens or 1) for each in most]))
    for name, done, old, share, limit in zip(
        names, read, old_shares, mix.shares, most, strict=True
    ):
        if left and share and old != share and done + share * left > limit * _SLACK:
            raise UserError(
                f"The job has read {done:,} tokens of {name}, and the rest of the run would "
                "take it past dataset.max_epochs. Raise that, or lower its dataset_weights."
            )
    return mix


def capped(weights: Sequence[float], caps: Sequence[float]) -> list[float]:
    """Returns shares in the proportion of the weights, but for those that their caps hold down."""
    shares, rest = [0.0] * len(weights), 1.0
    waiting = sorted((n for n, x in enumerate(weights) if x), key=lambda n: caps[n] / weights[n])
    for done, number in enumerate(waiting):
        fair = rest * weights[number] / sum(weights[each] for each in waiting[done:])
        shares[number] = min(fair, caps[number])
        rest -= shares[number]
    return shares


def run_tokens(mix: Mix, spec: DataSpec) -> tuple[float, float | None]:
    """Returns the tokens of the whole run, and of its rest if it is about to train."""
    if spec.epochs:
        pairs = zip(mix.sizes, mix.weights, strict=True)
        tokens = spec.epochs * sum(size for size, weight in pairs if weight)
        return tokens, None if spec.progress is None else tokens - spec.progress[1]
    step_tokens = spec.global_batch_size * spec.seq_len
    tokens = spec.last_step * step_tokens
    return tokens, None if spec.progress is None else tokens - spec.progress[0] * step_tokens


def _size(source: Source, spec: DataSpec) -> float:
    return estimated_tokens(source, spec.rules, spec.tokenizer)


def _rough_size(source: Source, spec: DataSpec) -> float:
    with suppress(UserError):  # A damaged file is reported by the lane that reads it.
        return estimated_tokens(source, spec.rules, spec.tokenizer, _SLICES_FOR_A_GLANCE)
    return 0
