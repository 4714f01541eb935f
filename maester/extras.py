"""The optional libraries, as pyproject.toml has them.

A message names the libraries, not `maester[extra]`: on PyPI that name is another project's.
"""

import shlex

EXTRAS = {
    "liger": ["liger-kernel>=0.8.7,<0.9"],
    "fla": ["fla-core>=0.6.2,<0.7"],
    "eval": ["lm-eval>=0.4.13,<0.5"],
    "s3": ["s3fs>=2026.9"],
    "gs": ["gcsfs>=2026.12"],
    "speech": ["av>=14", "snac>=1.2.1,<2", "soxr"],
}


def install_command(extra: str) -> str:
    return shlex.join(["pip", "install", *EXTRAS[extra]])
