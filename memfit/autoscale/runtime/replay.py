"""Makes a tape's calls as they stand, on the whole batch: the plain step, without its Python."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from memfit.autoscale.capture.shadow import Meta
from memfit.autoscale.capture.signature import Signature
from memfit.autoscale.capture.tape import Call, Input, Tape
from memfit.autoscale.capture.tensors import strided_copy
from memfit.autoscale.device import torch_private as private
from memfit.autoscale.state.random_state import drawing_from


class Replay:
    """Computes some slots from the tape's inputs, which it leaves as they are."""

    def __init__(self, tape: Tape, slots: Sequence[int]) -> None:
        self._tape, self._slots, roots = tape, slots, tape.roots
        self._calls = [
            call for call in tape.needed_for(slots) if getattr(call.what, "views", None) is None
        ]
        self._copied = {roots[slot] for slot in slots}
        last_use = {}
        for call in self._calls:
            last_use.update(
                {roots[slot]: call.position for slot in (*call.operands, *call.results)}
            )
            self._copied.update(roots[call.operands[i]] for i in getattr(call.what, "writes", ()))
        self._frees = defaultdict(list)
        for root in last_use.keys() - {roots[slot] for slot in slots}:
            self._frees[last_use[root]].append(root)

    def peak(self, device: torch.device) -> int:
        sizes, live, peak = {}, 0, 0
        for call in self._calls:
            for slot in call.results:
                meta = self._tape.metas[slot]
                own = slot in self._copied or not isinstance(call.what, Input)
                sizes[slot] = meta.nbytes if own and meta.device == device else 0
                live += sizes[slot]
            peak = max(peak, live + getattr(call.what, "workspace", 0))
            live -= sum(sizes[root] for root in self._frees[call.position])
        return peak

    def run(self) -> list[Tensor]:
        tape = self._tape
        memories: dict[int, Tensor] = {}

        def tensor(slot: int) -> Tensor:
            root = tape.roots[slot]
            return memories[root] if root == slot else tape.metas[slot].view_of(memories[root])

        for call in self._calls:
            if isinstance(call.what, Signature):
                memories.update(_results(call.what, call, list(map(tensor, call.operands))))
            else:
                (slot,) = call.results
                given = tape.inputs[slot]
                memories[slot] = strided_copy(given) if slot in self._copied else given
            for root in self._frees[call.position]:
                del memories[root]
        return list(map(tensor, self._slots))


def _results(signature: Signature, call: Call, operands: list[Tensor]) -> dict[int, Tensor]:
    op, named = signature.op, signature.bound(operands)
    args, kwargs = private.positional(op, named) if private.is_operator(op) else ((), named)
    device = next(result.device for result in signature.results if isinstance(result, Meta))
    with drawing_from(operands[-1], device) if signature.random else nullcontext():
        returned = op(*args, **kwargs)
    pairs = zip(signature.results, returned if signature.container else [returned], strict=True)
    made = [(meta, tensor) for meta, tensor in pairs if isinstance(meta, Meta)]
    # Shape functions promise some gradients that a kernel does not bother to make.
    return {
        slot: meta.empty() if tensor is None else meta.laid_out(tensor)
        for slot, (meta, tensor) in zip(call.results, made, strict=False)
    }
