"""Counts the work of plans for a CUDA card on fake tensors, and prices it for an RTX 3060."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.measure import Work
from benchmarks.published import workload_of
from benchmarks.session import Session
from memfit.autoscale.device.budget import SHARE_OF_FREE
from memfit.autoscale.device.hardware import GPU
from memfit.autoscale.estimate import CudaEstimator, copies, fake_gpu
from memfit.autoscale.estimate.backward import python_backward
from memfit.autoscale.estimate.dispatch import cuda_kernels
from memfit.autoscale.state.batch import map_tensors, tensors_in
from tests.replay import Planned, planned, replay

_FLOPS, _BYTES, _BUS, _CALL = 22e12, 310e9, 22e9, 20e-6
"""These are about 85% of the data sheet's rates for 16 bits, and the host's time for a call."""
_TWO_PASSES = "native_batch_norm", "cudnn_batch_norm", "instance_norm", "native_group_norm"


class Priced(Work):
    """A call takes the longer of its arithmetic and of its memory traffic."""

    def __init__(self) -> None:
        super().__init__()
        self.moved, self.seconds = Counter[str](), 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, name = (self.calls, self.flops), op.overloadpacket.__name__
        result = super().__torch_dispatch__(op, types, args, kwargs)
        read, made = (_bytes(each) for each in ((args, kwargs), result))
        if name in ("copy_", "fill_", "zero_") or name.endswith("_like"):
            read -= _bytes(args[0])
        if name == "native_batch_norm_backward" and not args[-1][0]:
            made = 0  # Only a fake tensor's kernel makes the gradient that is not asked for.
        elif name.startswith(_TWO_PASSES) and (name != "native_batch_norm" or args[5]):
            read *= 2  # Its sums come before the work on each element.
        if self.calls > before[0]:
            self.moved[name] += read + made
            self.seconds += max((self.flops - before[1]) / _FLOPS, (read + made) / _BYTES)
        return result

    def total(self, transferred: int = 0) -> float:
        """The host and the bus work beside the card."""
        return max(self.seconds, self.calls * _CALL, transferred / _BUS)


def _bytes(tensors: Any) -> int:
    def size(tensor: Tensor) -> int:
        sides = (side for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        return torch.Size(sides).numel() * tensor.itemsize

    return sum(map(size, tensors_in(tensors)))


def _plain(model: nn.Module, loss_fn: Any, batch: Any, dtype: torch.dtype) -> Priced:
    """Count torch's own step."""
    with fake_gpu.inserted() as mode, cuda_kernels("cuda"):
        model, loss_fn = copies.faked((model, loss_fn), mode, fake_gpu.DEVICE)
        with mode:
            inputs, targets = map_tensors(partial(torch.empty_like, device=fake_gpu.DEVICE), batch)
            with Priced() as work:
                with torch.autocast("cuda", dtype):
                    loss = loss_fn(model(inputs), targets)
                python_backward(loss, torch.ones_like(loss))
    return work


def _counted(step: Planned) -> tuple[Priced, float]:
    """Count a plan's work, and the seconds for which the card waits for the recording."""
    work, waits = Priced(), []

    def before(length: int) -> None:
        host = len(step.tape.operators(length)) * GPU.recording_seconds + work.calls * _CALL
        waits.append(host - work.seconds)

    replay(step, work, before)
    return work, max(waits)


def _recipe(name: str) -> tuple[nn.Module, Any, Any]:
    config, work = workload_of(name)
    return work.model, work.loss_fn, work.example(config.train.batch_size, work.crop)


def _nnunet() -> tuple[nn.Module, Any, Any]:
    from dynamic_network_architectures.architectures.unet import ResidualEncoderUNet

    levels = 6, [32, 64, 128, 256, 320, 320], nn.Conv3d, 3, [1, *[2] * 5], [1, 3, 4, 6, 6, 6]
    layers = dict(norm_op=nn.InstanceNorm3d, norm_op_kwargs={"affine": True}, conv_bias=True)
    layers |= dict(nonlin=nn.LeakyReLU, nonlin_kwargs={"inplace": True})
    patches = torch.zeros(2, 1, 160, 224, 192)
    model = ResidualEncoderUNet(1, *levels, 3, [1] * 5, **layers)
    return model, nn.CrossEntropyLoss(), (patches, patches[:, 0].long())


_CASES: dict[str, tuple[Callable[[], Any], str, int, float]] = {
    "`seg_cityscapes`": (partial(_recipe, "seg_cityscapes"), "bf16", 4, 1.1),
    "`seg_segformer`": (partial(_recipe, "seg_segformer"), "bf16", 4, 1.15),
    "`seg_deeplab`": (partial(_recipe, "seg_deeplab"), "bf16", 4, 1.1),
    "nnU-Net's residual encoder, 2 × 160 × 224 × 192": (_nnunet, "fp16", 6, 1.35),
}
"""Each has a precision, the card's gigabytes, and the most time that it may take."""


def plans(session: Session) -> None:
    session.columns = {"Step": "", "Card, GB": "", "Moved, GB": ".0f", "Plain": ".0f"}
    session.columns |= {"Calls": ",", "Time": ".2f", "With recording": ".2f", "Estimate": ".2f"}
    for name, (build, precision, gigabytes, most_time) in session.chosen(_CASES):
        model, loss_fn, batch = build()
        plain = _plain(
            model, loss_fn, batch, torch.float16 if precision == "fp16" else torch.bfloat16
        )
        options = dict(optimizer=torch.optim.AdamW(model.parameters()), precision=precision)
        budget = int(SHARE_OF_FREE * gigabytes * 2**30)
        step = planned(CudaEstimator(model, loss_fn, budget=budget, **options), *batch)
        ours, idle = _counted(step)
        plan = step.choice.plan
        alone = ours.total(plan.transferred_bytes) / plain.total()
        host = ours.calls * _CALL + len(step.tape.operators()) * GPU.recording_seconds
        whole = max(alone + idle / plain.total(), host / plain.total())
        times = alone, whole, plan.relative_time
        moved = (each.moved.total() / 1e9 for each in (ours, plain))
        met = times[1] <= most_time and abs(times[2] / times[1] - 1) <= 0.1
        session.add(name, gigabytes, *moved, ours.calls, *times, meets_target=met)
