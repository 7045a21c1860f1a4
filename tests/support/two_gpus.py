"""Runs a fairseq command as if there were two GPUs, so that fairseq spawns two ranks itself."""

import importlib
import sys

import torch

if __name__ == "__main__":
    module = importlib.import_module(sys.argv.pop(1))
    torch.cuda.device_count = lambda: 2
    module.cli_main()
