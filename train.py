"""The torchrun entry point: `torchrun --standalone --nproc-per-node 8 train.py CONFIG`."""

import sys

from maester.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
