"""Processes that need not import torch anew."""

import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

REPOSITORY = Path(__file__).resolve().parents[1]


def process_context(*modules):
    """Its processes are forks of a server, which imports the first caller's `modules` once."""
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["torch._dynamo", *modules])
    # A fork cannot use CUDA once an import has looked for a device.
    with mock.patch.dict(os.environ, PYTHONPATH=str(REPOSITORY), CUDA_VISIBLE_DEVICES=""):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")
