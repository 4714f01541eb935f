"""Which blocks have a sliding window, and transformers' `layer_types` for that."""

from collections.abc import Callable, Sequence

from maester.config.architecture import Architecture
from maester.errors import UserError

SLIDING, FULL = "sliding_attention", "full_attention"


def periodic_layer_types(layers: int, pattern: int) -> list[str]:
    """Returns the `layer_types` of a model in which every Nth block has no window."""
    return [SLIDING if (index + 1) % pattern else FULL for index in range(layers)]


def window_of(model: Architecture, index: int) -> int:
    """Returns a block's window, or 0, in a family in which every Nth block has none."""
    return model.sliding_window if (index + 1) % model.sliding_window_pattern else 0


def window_pattern_of(
    layer_types: Sequence[str] | None,
    default: int,
    rule: Callable[[int, int], list[str]] = periodic_layer_types,
    lowest: int = 1,
) -> int:
    """Finds the number, from `lowest` on, for which the family's `rule` gives these types.

    `rule` takes the count of blocks and that number. The `default` is tried first.
    """
    if not layer_types:
        return default
    for number in (default, *range(lowest, len(layer_types) + 2)):
        if rule(len(layer_types), number) == list(layer_types):
            return number
    raise UserError("its layer_types are not in the order that the family has.")
