"""The `[dataset]` table."""

import math
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)

from maester.config import limits
from maester.config.fields import Group, SourceName
from maester.urls import HubUrl

TokenId = Annotated[int, Field(ge=-1)]
Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]


class DatasetSettings(Group):
    data_dirs: list[SourceName] = Field(default=["data/toy"], min_length=1)
    """The sources to train on. Each is a folder (searched recursively), a file or a glob, here
    or under `s3://`, `gs://` or `hf://datasets/`."""
    dataset_weights: list[NonNegativeFloat] | None = None
    """Each source's share of the tokens, as `"0.7,0.3"` or a list. Unset, they follow the
    sources' sizes in tokens."""
    max_epochs: list[PositiveFloat] | None = None
    """The most epochs that the run takes of a source: one number, or one for each. That caps its
    share, and the other sources take up the rest."""
    eval_dirs: list[SourceName] = Field(default=[])
    """Sources to validate on, each named after its folder."""
    hub_commits: dict[str, Commit] = Field(default={})
    """The commit that is read of each dataset on the hub, by its `OWNER/NAME` or
    `OWNER/NAME@BRANCH`. A job adds the newest of each that is missing, and keeps it."""
    max_outage_seconds: limits.Timeout = 300
    """How long a running job waits for a bucket or the hub that fails. Then it saves and stops."""
    text_column: str = "text"
    """The column or JSON key with the text or token ids. `a.b` reaches into nested records."""
    text_documents: Literal["file", "paragraph", "line"] = "file"
    """What a document is in a `.txt` file: the `file`, a `paragraph` or a `line`. Paragraphs end at
    blank lines."""
    skip_bad_records: bool = False
    """Skip and count the records that cannot be read. Otherwise they stop the job."""
    keep_rejected_answers: bool | None = None
    """Whether to train on conversations that are marked as rejected, as by `"label": false`.
    Unset, they are left out, unless the job has begun with them."""
    max_record_mib: limits.MemoryLimit = 32
    """A record of more MiB than this counts as unreadable. A long book has about 3."""
    restart_changed_sources: bool = False
    """At a resume, read a source whose files have changed from its start. Otherwise the resume is
    refused."""
    allow_tokenizer_mismatch: bool = False
    """Accept starting weights and token files that belong to another tokenizer than the job's."""
    bos_token: TokenId | None = None
    """The token id put before each document; -1 for none. Unset, the tokenizer's BOS, if it
    uses one."""
    eos_token: TokenId | None = None
    """The token id put after each document; -1 for none. Unset, the tokenizer's EOS."""
    drop_tokens: list[NonNegativeInt] = Field(default=[])
    """Token ids to strip from both ends of a document, as `"0,2"` or a list. BOS and EOS are always
    stripped."""
    num_lanes: limits.Sequences | None = None
    """The data is read as this many independent streams, and the job can run on any number of
    data-parallel ranks that divides it. Unset, the job's first global batch size."""
    cache_row_groups: bool = True
    """Keep small Parquet row groups decoded in memory. Does not change the samples."""
    num_data_workers: NonNegativeInt = 1
    """Processes per rank that read and tokenize; 0 for none. Does not change the samples."""

    def pinned(self) -> Self:
        """Returns a copy whose sources on the hub have their `hub_commits` in their URLs."""

        def at_its_commit(name: str) -> str:
            url = HubUrl.of(name)
            return url.at(self.hub_commits.get(url.dataset, url.revision)) if url else name

        if not self.hub_commits:
            return self
        return self.changed(
            data_dirs=list(map(at_its_commit, self.data_dirs)),
            eval_dirs=list(map(at_its_commit, self.eval_dirs)),
        )

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        weights, sources = self.dataset_weights, len(self.data_dirs)
        if weights is not None and len(weights) != sources:
            raise ValueError(
                f"dataset_weights has {len(weights)} entries and data_dirs has {sources}. "
                "Give one weight for each source"
            )
        if weights is not None and not any(weights):
            raise ValueError("dataset_weights needs a weight above 0")
        if self.max_epochs is not None and len(self.max_epochs) not in (1, sources):
            raise ValueError(
                f"max_epochs has {len(self.max_epochs)} entries and data_dirs has {sources}. "
                "Give one number, or one for each source"
            )
        if math.isinf(sum(weights or [])):
            raise ValueError("the sum of dataset_weights overflows. Scale them down")
        return self


class DataSettings(Group):
    """Data"""

    dataset: DatasetSettings = DatasetSettings()
    """What to read, and how."""
