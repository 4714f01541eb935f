import os
from functools import partial

import hypothesis
import pytest
import torch

from tests.support.speech import tiny_speech
from tests.support.tasks import write_tasks
from tests.support.tiny import tiny_config, tiny_sft, write_toy

pytest_plugins = ["tests.support.data_fixtures", "tests.support.slurm", "tests.support.storage"]

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")

# A test run inside a job or with a user's settings must not inherit them.
for name in [
    name for name in os.environ if name.startswith(("MAESTER_", "SLURM_", "SBATCH_", "WANDB_"))
]:
    del os.environ[name]
os.environ["SLURM_CONF"] = os.devnull  # Without one, SLURM's commands look for a cluster in DNS.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
# Else the hub's client asks the hub about its caller, also where a stand-in is meant.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Nor may a cloud's client ever look for keys at a metadata address.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
# Tests share the cores, and a thread that spins for its busy partner slows them severalfold.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Else each process that compiles starts others, which import torch, to compile or probe the CPU.
os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "1"}
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before anything imports triton.


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return write_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def tiny(toy, tmp_path):
    return partial(tiny_config, toy, tmp_path / "jobs")


@pytest.fixture
def chatty(toy, tmp_path):
    return partial(tiny_sft, toy, tmp_path / "jobs")


@pytest.fixture
def on_the_cpu(monkeypatch):
    """For the processes that the test starts."""
    for kind in ("CUDA", "HIP"):
        monkeypatch.setenv(f"{kind}_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache_of_data_sets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        patch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        yield


@pytest.fixture
def spoken(toy, tmp_path):
    return partial(tiny_speech, toy, tmp_path / "jobs")
