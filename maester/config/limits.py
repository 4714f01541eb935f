"""The largest values of settings. Each is far beyond any real run, and short of an overflow."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

MOST_SEQUENCES = 2**24
MOST_STEP_TOKENS = 2**33

_POWERS = {"": 0, "K": 3, "M": 6, "B": 9, "T": 12}


def _count(value: Any) -> Any:
    """Reads a count that is written as "2e12", "2T" or "1.5B"."""
    if not isinstance(value, str):
        return value
    found = re.fullmatch(r"(\d[\d_]{0,30}(?:\.\d{1,30})?(?:E\+?\d\d?)?) ?([KMBT]?)", value.upper())
    if not found:
        raise ValueError(f'should be a count such as 2e12, "2T" or "300B", but is {value!r}')
    return Decimal(found[1]).scaleb(_POWERS[found[2]])


Sequences = Annotated[int, Field(gt=0, le=MOST_SEQUENCES)]
SequenceLength = Annotated[int, Field(gt=0, le=2**24)]
Steps = Annotated[int, Field(ge=0, le=2**63 - 1)]
Epochs = Annotated[float, Field(gt=0, le=1e18)]
Tokens = Annotated[int, Field(gt=0, le=2**63 - 1), BeforeValidator(_count)]

# With these, no parameter has more bytes than torch can count.
Width = Annotated[int, Field(gt=0, le=2**20)]
ScaledWidth = Annotated[int, Field(gt=0, le=2**17)]
"""muP's width has a lower limit, as other sizes grow with it and must keep their own."""
Layers = Annotated[int, Field(gt=0, le=10_000)]
Heads = Annotated[int, Field(gt=0, le=2**16)]
HeadWidth = Annotated[int, Field(gt=0, le=2**16)]
Rows = Annotated[int, Field(gt=0, le=2**24)]
Experts = Annotated[int, Field(ge=0, le=2**14)]  # Their numbers are sorted in 16 bits.

# A huge value of these is a way to say "no limit", so it is lowered to one that means the same.
# torch counts a deadline in 63 bits of nanoseconds: beyond 7e9 s it hangs, or times out at once.
Timeout = Annotated[int, Field(gt=0, le=10**14), AfterValidator(lambda x: min(x, 10**9))]
MemoryLimit = Annotated[float, Field(gt=0), AfterValidator(lambda x: min(x, 2.0**30))]
