"""Ways to train with DistributedDataParallel, written once for minigrad and for PyTorch.

    mpiexec -n 2 python ddp_cases.py minigrad DEVICE FOLDER
    torchrun --nproc-per-node 2 ddp_cases.py torch cpu FOLDER

Each rank saves its gradients and its final state. minigrad also runs each case compiled, in three ways.
"""

import contextlib
import copy
import importlib
import inspect
import os
import sys

import numpy as np

library, device, folder = sys.argv[1:]
torch = importlib.import_module(library)
nn, dist = torch.nn, importlib.import_module(f"{library}.distributed")
DDP = importlib.import_module(f"{library}.nn.parallel").DistributedDataParallel
dist.init_process_group("gloo")
rank = int(os.environ["RANK"])
STEPS = 4


def numbers(seed, *shape):
    """Others on each rank."""
    return torch.tensor(np.random.default_rng([seed, rank]).normal(size=shape).astype(np.float32), device=device)


class Net(nn.Module):
    def __init__(self, buffers=False, spare=False):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(4, 4, bias=False), nn.Linear(4, 4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.norm = nn.BatchNorm1d(4) if buffers else nn.Identity()
        if buffers:
            self.register_buffer("shift", numbers(1, 4), persistent=False)
            self.register_buffer("mask", numbers(2, 4) > -0.5)
            self.register_buffer("small", numbers(3, 2).bfloat16())
        if spare:
            self.sometimes, self.never = nn.Linear(4, 4), nn.Linear(4, 4)
        self.has_buffers = buffers
        self.to(device)
        with torch.no_grad():
            for i, p in enumerate(self.parameters()):
                p.copy_(numbers(10 + i, *p.shape) / 2)

    def forward(self, x, detour=False):
        x = self.second(self.norm(self.first(x)).tanh())
        if self.has_buffers:
            x = (x + self.shift) * self.mask
        return self.last(self.sometimes(x) if detour else x)


class Case:
    """`step` leaves the gradients. The optimizer's step follows."""

    net, options = {}, {}

    def prepare(self, net):
        pass

    def step(self, model, x, is_odd):
        model(x).square().mean().backward()

    def update(self, optimizer):
        optimizer.step()
        optimizer.zero_grad()

    def between(self, model, x, i):
        pass


class NoSync(Case):
    def step(self, model, x, is_odd):
        for i, part in enumerate(x.chunk(3)):
            with model.no_sync() if i < 2 else contextlib.nullcontext():
                model(part).square().mean().backward()


class NeverSynced(Case):
    """The ranks drift apart, as they were told to."""

    def step(self, model, x, is_odd):
        with model.no_sync():
            loss = model(x).square().mean()
        loss.backward()


class AsNanoGPT(Case):
    net = {"buffers": True}  # noqa: RUF012

    def step(self, model, x, is_odd):
        for i, part in enumerate(x.chunk(3)):
            model.require_backward_grad_sync = i == 2
            (model(part).square().mean() / 3).backward()

    def between(self, model, x, i):
        if rank == 0 and 0 < i < STEPS - 1:  # after the first step, PyTorch has something else to send
            model.eval()
            with torch.no_grad():
                model(x), model(x)
            model.train()


class AveragedTwice(Case):
    def step(self, model, x, is_odd):
        for part in x.chunk(2):
            model(part).square().mean().backward()

    def update(self, optimizer):
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


class TwoCalls(Case):
    def step(self, model, x, is_odd):
        (model(x) * model(-x)).mean().backward()


class OneRankLooksAtGradients(Case):
    def between(self, model, x, i):
        if rank == 0:
            model.module(x).sum().backward()
            model.zero_grad()


class Buffers(Case):
    net = {"buffers": True}  # noqa: RUF012


class OwnBuffers(Buffers):
    options = {"broadcast_buffers": False}  # noqa: RUF012


class BuffersSentOnce(Buffers):
    options = {"forward_sync_buffers": False}  # noqa: RUF012


class NoInitialSync(Case):
    options = {"init_sync": False, "gradient_as_bucket_view": True, "bucket_cap_mb": 1}  # noqa: RUF012


class Ignored(Buffers):
    def prepare(self, net):
        prefix = "_orig_mod." if hasattr(net, "_orig_mod") else ""  # as in llama2.c
        net._ddp_params_and_buffers_to_ignore = {prefix + "shift", prefix + "second.bias"}


class Frozen(Case):
    def prepare(self, net):
        net.second.requires_grad_(False)


class Unused(Case):
    net, options = {"spare": True}, {"find_unused_parameters": True}

    def step(self, model, x, is_odd):
        model(x, detour=is_odd and rank == 1).square().mean().backward()


class Scaled(Case):
    """One rank overflows at every other step, and all skip it."""

    def prepare(self, net):
        self.scaler = torch.amp.GradScaler(device, init_scale=1024.0)

    def step(self, model, x, is_odd):
        self.scaler.scale(model(x).square().mean() * (1e38 if is_odd and rank == 1 else 1.0)).backward()

    def update(self, optimizer):
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()


def array(x):
    return np.array("None") if x is None else x.detach().float().cpu().numpy().copy()


def train(case, way):
    net = Net(**case.net)
    net = torch.compile(net) if way == "DDP(compile)" else net
    case.prepare(net)
    model = DDP(net, **case.options)
    model = torch.compile(model) if way == "compile(DDP)" else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.1)

    def step(x, is_odd):
        case.step(model, x, is_odd)
        gradients = {name: None if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}
        case.update(optimizer)
        return gradients

    step, results = torch.compile(step) if way == "whole step" else step, {}
    for i in range(STEPS):
        gradients = step(x := numbers(100 + i, 12, 4), i % 2 == 1)
        if not (isinstance(case, Scaled) and i % 2):  # which infinities and NaNs those have is no matter
            results |= {f"gradient {i} of {name}": array(gradient) for name, gradient in gradients.items()}
        case.between(model, x, i)
    if way == "whole step" and type(case) in (Case, NoSync, Buffers):
        assert step.explain(x, False).why == [], step.explain(x, False).why  # it replays
    if way == "compile(DDP)" and type(case) in (Case, Buffers):
        assert "replayed" in str(model.explain(x)), model.explain(x)
    return results | {name: array(x) for name, x in model.state_dict().items()}


def two_models():
    """The ranks reach them in different orders."""
    models = [DDP(Net()), DDP(Net())]
    models[1] = copy.deepcopy(models[1]) if library == "minigrad" else models[1]
    order = (1, 0) if rank and library == "minigrad" else (0, 1)  # PyTorch would mix their gradients up
    sum(models[i](numbers(i, 3, 4)).square().mean() for i in order).backward()
    return {f"{i}.{name}": array(p.grad) for i in (0, 1) for name, p in models[i].named_parameters()}


def nested():
    """As in a checkpoint of one's own: an inner backward pass comes before the first layer has its gradient."""

    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.x, ctx.layer = x.detach(), layer
            return layer(x)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                ctx.layer(ctx.x.requires_grad_()).backward(gradient)
            return ctx.x.grad, None

    class Checkpointed(Net):
        def forward(self, x):
            return Again.apply(self.last(x), self.second)

    (model := DDP(Checkpointed()))(numbers(0, 3, 4)).square().mean().backward()
    return {name: array(p.grad) for name, p in model.named_parameters()}


def subclasses(cls):
    return [cls, *(each for child in cls.__subclasses__() for each in subclasses(child))]


found = {("two models", "eager"): two_models(), ("nested", "eager"): nested()}
for way in ("eager", "DDP(compile)", "compile(DDP)", "whole step") if library == "minigrad" else ("eager",):
    for case in subclasses(Case):
        if case.options.keys() <= inspect.signature(DDP).parameters.keys():  # an older PyTorch has fewer
            found[case.__name__, way] = train(case(), way)
arrays = {"|".join([*key, name]): x for key, results in found.items() for name, x in results.items()}
np.savez(os.path.join(folder, f"{rank}.npz"), **arrays)
dist.barrier()
dist.destroy_process_group()
