import os
from importlib.util import find_spec

import pytest

if not find_spec("torch_xla"):
    pytest.exit("These tests need torch-xla. Run `make test-xla`.", returncode=2)
# With the second, torch-xla asks no cloud's metadata server what it runs on.
os.environ |= {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
