"""The fork server imports this once, so that no rank pays for these imports and schemas itself.

A rank imports the test module whose function it runs, and so all that this module imports.
"""

import importlib
from contextlib import suppress

from maester.config import Config
from maester.config.settings import OptimizerSettings

_MODULES = [
    *("maester.training.startup", "maester.cli.train", "tests.support.live", "tests.support.tiny"),
    *("torch._dynamo", "torch._inductor.compile_fx", "torch.utils.serialization"),
    *("pytest", "hypothesis", "transformers"),
]

for name in _MODULES:
    with suppress(ImportError):  # `make gpu-check` does without some.
        importlib.import_module(name)
for group in (Config, OptimizerSettings):
    group.model_rebuild()
