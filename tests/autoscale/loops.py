"""Training loops as people write them. Each takes a model from `dropping` through one step."""

import copy
import io
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from memfit import plan_of, wrap
from tests.autoscale.small import batch, net
from tests.autoscale.worlds import World
from tests.parity import assert_same, cross_entropy, descend, placed, seed_everything


def usual(model, step):
    inputs, masks = batch(seed=step)
    (loss := cross_entropy(model(inputs), masks)).backward()
    return loss.detach()


def assert_same_loop(build, loop=usual, steps=3, **options):
    """`loop(model, step)` returns whatever else is to be compared."""
    models = []
    for _ in range(2):
        seed_everything(100)
        models.append(placed(build()))
    assert wrap(models[1], **options) is models[1]
    for step in range(steps):
        states = []
        for model in models:
            seed_everything(step)
            states.append(World(model).state(None, loop(model, step)))
            descend(model)
        assert_same(states[1], states[0])
    return plan_of(models[1])


def dropping():
    return net(nn.Dropout(0.2), nn.Tanh())


def two_views(model, step):
    (first, masks), (second, _) = batch(seed=step), batch(seed=step + 9)
    (cross_entropy(model(first), masks) + model(second).square().mean()).backward()


def twice_backward(model, step):
    inputs, masks = batch(seed=step)
    logits = model(inputs)
    cross_entropy(logits, masks).backward(retain_graph=True)
    logits.square().mean().backward()


def without_backward(model, step):
    model(batch(seed=7)[0])
    with torch.no_grad():
        predicted = model(batch(seed=8)[0])
    return predicted, usual(model, step)


def behind_another_layer(model, step):
    scale = placed(torch.ones(3, 1, 1, dtype=torch.float64)).requires_grad_()
    inputs = batch(seed=step)[0] * scale
    (model(inputs).square().mean() + inputs.mean()).backward()
    return scale.grad


def on_its_own_output(model, step):
    model(model(batch(seed=step)[0])).square().mean().backward()


def by_grad(model, step):
    inputs = batch(seed=step)[0].requires_grad_()
    return torch.autograd.grad(model(inputs).square().sum(), [inputs, model[0].weight])


def with_a_hooks_map(model, step):
    maps = []
    hook = model[1].register_forward_hook(lambda module, args, output: maps.append(output))
    (model(batch(seed=step)[0]).mean() + maps[0].tanh().square().mean()).backward()
    hook.remove()
    return maps


def changing_the_output(model, step):
    logits = model(batch(seed=step)[0])
    logits[:, 0] *= 2
    logits.square().mean().backward()


def changing_shapes(model, step):
    model(batch(3 + step % 2, side=8 + 2 * step)[0]).square().mean().backward()


def with_gradient_hooks(model, step):
    seen = []
    hooks = (
        model[0].weight.register_hook(lambda gradient: gradient * 2),
        (model[0].weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.clone()))),
    )
    usual(model, step), usual(model, step + 5)
    for hook in hooks:
        hook.remove()
    return seen


def evaluating_in_between(model, step):
    first = model.eval()(batch(seed=step)[0])
    first.square().mean().backward()
    with torch.inference_mode():
        predicted = model(batch(seed=5)[0])
    return predicted.clone(), usual(model.train(), step)


def frozen(model, step):
    return model.requires_grad_(False)(batch(seed=step)[0])


def energy(tensor):
    return tensor.square().mean()


def with_feature(model, inputs):
    maps = []
    hook = model[1].register_forward_hook(lambda module, args, output: maps.append(output))
    logits = model(inputs)
    hook.remove()
    return maps[0], logits


def hooking_a_feature(model, step):
    feature, logits = with_feature(model, batch(seed=step)[0])
    feature.register_hook(torch.neg)
    (energy(logits) + energy(feature)).backward()


def with_a_features_gradient(model, step):
    feature, logits = with_feature(model, batch(seed=step)[0])
    return torch.autograd.grad(energy(logits) + energy(feature), feature)


def retaining_gradients(model, step):
    feature, logits = with_feature(model, batch(seed=step)[0])
    feature.retain_grad(), logits.retain_grad()
    energy(logits).backward()
    return feature.grad, logits.grad


def with_a_modules_backward_hook(model, step):
    norms = []
    hook = model[3].register_full_backward_hook(lambda m, into, out: norms.append(into[0].norm()))
    usual(model, step)
    hook.remove()
    return norms


def with_a_gradient_penalty(model, step):
    inputs = batch(seed=step)[0].requires_grad_()
    logits = model(inputs)
    (slope,) = torch.autograd.grad(energy(logits), inputs, create_graph=True)
    (logits.mean() + slope.square().sum()).backward()
    return inputs.grad


def changing_a_weight_before_backward(model, step):
    loss = energy(model(batch(seed=step)[0]))
    model[0].bias.data.mul_(0.5)
    with torch.no_grad():
        model[-1].bias.add_(1)
    loss.backward()


def refilling_a_numpy_buffer(model, step):
    buffer, loss = np.zeros((5, 3, 8, 12)), 0
    for view in range(2):
        buffer[:] = batch(seed=step + view)[0].cpu().numpy()
        loss = loss + energy(model(placed(torch.from_numpy(buffer)) / 2))
    loss.backward()


def reading_before_backward(model, step):
    inputs, masks = batch(seed=step)
    loss = cross_entropy(logits := model(inputs), masks)
    with torch.no_grad():
        accuracy = (logits.argmax(1) == masks).double().mean()
    read = loss.item(), float(model[1].running_mean[0]), logits[0, 0].detach().cpu().numpy().sum()
    model.zero_grad()
    loss.backward()
    return accuracy, read


def reading_in_a_thread(model, step):
    loss = energy(model(batch(seed=step)[0]))
    with ThreadPoolExecutor(1) as pool:
        value = pool.submit(lambda: float(loss.detach() * 2)).result()
    loss.backward()
    return value


def with_backward_in_a_thread(model, step):
    loss = energy(model(batch(seed=step)[0]))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()


def copying_before_backward(model, step):
    loss = energy(model(batch(seed=step)[0]))
    twin = copy.deepcopy(model)
    torch.save(model.state_dict(), file := io.BytesIO())
    loss.backward()
    return dict(twin.state_dict()), dict(torch.load(io.BytesIO(file.getvalue())))


def failing_before_backward(model, step):
    with suppress(ZeroDivisionError):
        (energy(model(batch(seed=9)[0])) * (1 // 0)).backward()
    return usual(model, step)


def with_its_own_teacher(model, step):
    logits = model(inputs := batch(seed=step)[0])
    with torch.no_grad():
        teacher = model.eval()(inputs.flip(3))
    model.train()
    energy(logits - teacher).backward()


def validating_before_backward(model, step):
    loss = energy(model(batch(seed=step)[0]))
    with torch.inference_mode():
        predicted = model(batch(seed=4)[0])
    loss.backward()
    return predicted.clone()


def in_reverse_order(model, step):
    losses = [energy(model(batch(seed=step + view)[0])) for view in range(2)]
    for loss in reversed(losses):
        loss.backward()


def keeping_a_graph_past_the_next_step(model, step):
    loss = energy(model(inputs := batch(seed=step)[0]))
    usual(model, step + 1), usual(model, step + 2)
    loss.backward()
    return inputs


def for_some_weights(model, step):
    energy(model(batch(seed=step)[0])).backward(inputs=[model[0].weight, model[-1].bias])


def from_given_gradients(model, step):
    logits = model(inputs := batch(seed=step)[0])
    torch.autograd.backward([logits, logits.mean()], [inputs, None])


def calling_its_parts(model, step):
    maps = batch(seed=step)[0]
    for layer in model:
        maps = layer(maps)
    energy(maps).backward()


def under_a_checkpoint(model, step):
    for reentrant in (False, True):
        inputs = batch(seed=step)[0].requires_grad_()
        energy(checkpoint(model, inputs, use_reentrant=reentrant)).backward()
    return inputs.grad


def in_forward_mode(model, step):
    inputs = batch(seed=step)[0]
    with forward_ad.dual_level():
        dual = model.eval()(forward_ad.make_dual(inputs, inputs.cos()))
        tangent = forward_ad.unpack_dual(dual).tangent.detach()
    return tangent, usual(model.train(), step)


def with_each_samples_gradient(model, step):
    def loss(weights, sample):
        return energy(torch.func.functional_call(model.eval(), weights, (sample[None],)))

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    gradients = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, batch(seed=step)[0])
    return gradients, usual(model.train(), step)


def with_torch_func_in_the_loss(model, step):
    logits = model(batch(seed=step)[0])
    torch.func.vmap(torch.func.grad(lambda x: x.tanh().sum()))(logits).mean().backward()


def reshaping_a_view_in_place(model, step):
    logits = model(batch(seed=step)[0])
    diagonal = logits.diagonal(0, -2, -1).unsqueeze_(0)
    diagonal[..., -1] += 1
    (energy(logits) + energy(diagonal)).backward()


class CompiledSquare(torch.autograd.Function):
    """It reads its tensors' memory as a C++ extension does, without an operator."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x := x.contiguous())
        return torch.from_dlpack(torch.to_dlpack(x)).square() if x.is_cpu else x.square()

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0]
        return 2 * x * (torch.from_dlpack(torch.to_dlpack(grad)) if x.is_cpu else grad)


def with_a_compiled_loss(model, step):
    CompiledSquare.apply(model(batch(seed=step)[0])).mean().backward()


def updating_with_a_retained_graph(model, step):
    optimizer = torch.optim.Adam([model[1].weight, model[-1].weight], eps=0.1)
    (loss := energy(model(batch(3, seed=step)[0]))).backward(retain_graph=True)
    optimizer.step()
    return loss


def with_a_graph_for_the_gradients(model, step):
    with warnings.catch_warnings(action="ignore"):
        energy(model(batch(seed=step)[0])).backward(create_graph=True)
    curvature = torch.autograd.grad(energy(model[-1].weight.grad), model[-1].bias)
    for weight in model.parameters():
        weight.grad = weight.grad.detach()
    return curvature, usual(model, step)


def with_a_closure(model, step):
    optimizer = torch.optim.LBFGS([model[-1].weight], lr=0.1, max_iter=2)
    optimizer.step(lambda: (model.zero_grad(), usual(model, step))[1])


def with_a_loss_for_each_sample(model, step):
    logits = model(batch(seed=step)[0])
    sum(logits[index][logits[index] > 0].mean() for index in (0, 1, 2, -1)).backward()


LOOPS = [
    with_a_loss_for_each_sample,
    *(usual, two_views, twice_backward, without_backward, behind_another_layer, by_grad),
    *(on_its_own_output, with_a_hooks_map, changing_the_output, changing_shapes),
    *(with_gradient_hooks, evaluating_in_between, hooking_a_feature, with_a_features_gradient),
    *(retaining_gradients, with_a_modules_backward_hook, with_a_gradient_penalty),
    *(changing_a_weight_before_backward, refilling_a_numpy_buffer, reading_before_backward),
    *(reading_in_a_thread, with_backward_in_a_thread, copying_before_backward),
    *(failing_before_backward, with_its_own_teacher, validating_before_backward, in_reverse_order),
    *(keeping_a_graph_past_the_next_step, for_some_weights, from_given_gradients),
    *(updating_with_a_retained_graph, with_a_graph_for_the_gradients),
    *(calling_its_parts, under_a_checkpoint, in_forward_mode, with_each_samples_gradient),
    *(with_torch_func_in_the_loss, reshaping_a_view_in_place, with_a_closure, with_a_compiled_loss),
]
NEED_WHOLE_TENSORS = {
    with_a_loss_for_each_sample,
    *(with_a_gradient_penalty, refilling_a_numpy_buffer, reading_before_backward),
    *(with_backward_in_a_thread, reshaping_a_view_in_place, with_a_compiled_loss),
}
