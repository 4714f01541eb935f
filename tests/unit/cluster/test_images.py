"""A token in the URL of a container image stays in the environment."""

import subprocess

import pytest

from maester.cli import main
from maester.cluster.images import as_shell_word
from maester.errors import UserError
from maester.job.folder import JobFolder
from tests.support.live import write_config

TOKEN = "s3cr3t $(x) 'token'"


@pytest.mark.parametrize("image", ["docker://me:${TOK}@registry.test/a b", "${URL}"])
def test_a_token_is_expanded_only_when_the_script_runs(tiny, tmp_path, monkeypatch, image):
    monkeypatch.setenv("TOK", TOKEN)
    monkeypatch.setenv("URL", url := f"docker://me:{TOKEN}@registry.test/a b")
    config = tiny(container=image, site="local", time="10:00", gpus_per_node=1)
    assert main(["submit", str(write_config(config, tmp_path)), "--dry-run"]) == 0
    job = JobFolder.of(config)
    assert not [x for x in tmp_path.rglob("*") if x.is_file() and b"s3cr3t" in x.read_bytes()]
    assert (word := as_shell_word(image)) in (job.root / "slurm.sh").read_text()
    assert subprocess.check_output(["bash", "-c", f"printf %s {word}"], text=True) == url
    for name in ("TOK", "URL"):
        monkeypatch.delenv(name)
    assert job.saved_config().container == image


def test_a_password_that_is_spelled_out_or_unset_is_refused():
    with pytest.raises(UserError, match="its password would be written"):
        as_shell_word("docker://me:s3cr3t@registry.test/image")
    with pytest.raises(UserError, match="which is not set"):
        as_shell_word("docker://me:${NO_SUCH_TOKEN}@registry.test/image")
    assert as_shell_word("docker://ubuntu:24.04@sha256:abc")
