"""A GPU's streams, through the interface that all kinds share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def working_on(stream: torch.Stream) -> Iterator[None]:
    """This is `with stream`, which torch 2.6 lacks. Setting a stream also selects its device."""
    index = torch.accelerator.current_device_index()
    before = torch.accelerator.current_stream(stream.device)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)
        torch.accelerator.set_device_index(index)


def side_stream(device: torch.device) -> torch.Stream | None:
    """Return a stream that runs beside the current one, or None if the device has only one."""
    stream = torch.Stream(device)
    return None if stream == torch.accelerator.current_stream(device) else stream
