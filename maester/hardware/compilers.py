"""The programs with which kernels are built while a job starts."""

import functools
import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from maester.hardware.abilities import abilities_of
from maester.hardware.device import has_bfloat16


def missing_compiler(device: torch.device) -> str | None:
    """Returns what is missing to compile for this device and how to get it, or None.

    Triton needs a C compiler and Python's headers, as it builds its launchers as extensions.
    """
    if device.type == "cpu":
        default = "clang++" if sys.platform == "darwin" else "g++"
        found = shutil.which(os.environ.get("CXX", default))
        return None if found else "there is no C++ compiler. Install g++, or name one in CXX"
    if abilities_of(device).compile_backend != "inductor":
        return None
    if find_spec("triton") is None:
        return "Triton is not installed. Install the version that this build of torch requires"
    c_compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(name) for name in c_compilers):
        return "there is no C compiler for Triton. Install gcc, or name one in CC"
    if not _has_python_headers():
        return "Triton's C compiler has no Python.h. Install Python's headers, as python3-dev"
    return None


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Returns whether Maester's own Triton kernels run here, as from the A100 on and on AMD."""
    return device.type == "cuda" and has_bfloat16(device) and not missing_compiler(device)


def _has_python_headers() -> bool:
    searched = (os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH"))
    folders = [sysconfig.get_path("include", "posix_prefix"), *":".join(searched).split(":")]
    return any(Path(folder, "Python.h").exists() for folder in folders)
