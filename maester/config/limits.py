"""The largest values of settings. Each is far beyond any real run, and short of an overflow."""

from typing import Annotated

from pydantic import AfterValidator, Field

MOST_SEQUENCES = 2**24
MOST_STEP_TOKENS = 2**33

Sequences = Annotated[int, Field(gt=0, le=MOST_SEQUENCES)]
SequenceLength = Annotated[int, Field(gt=0, le=2**24)]
Steps = Annotated[int, Field(ge=0, le=2**63 - 1)]
Epochs = Annotated[float, Field(gt=0, le=1e18)]
Tokens = Annotated[int, Field(gt=0, le=2**63 - 1)]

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
