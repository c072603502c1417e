"""The conformance suite's table: things that real training code does.

A program is given a `Run`, and is the same text for one plain process and for any number of ranks.
Where ranks take different paths, the plain process takes each for that rank's rows.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_, parametrizations, parametrize, prune
from torch.optim import SGD, AdamW, swa_utils
from torch.utils.checkpoint import checkpoint


class Batch(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    owner: torch.Tensor


@dataclasses.dataclass
class Program:
    function: Callable
    refused_under: tuple[str, ...] = ()
    error: str = ""
    onset: int = 0
    """The step at which it first does what is refused."""
    tolerance: float = 0


PROGRAMS = {}
BOTH = ("ddp", "fsdp")


def program(function=None, **expectations):
    def add(function):
        PROGRAMS[function.__name__] = Program(function, **expectations)
        return function

    return add(function) if function else add


class Block(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.up, self.down = nn.Linear(8, 7), nn.Linear(7, 8)
        self.middle = middle or nn.Identity()

    def forward(self, x):
        return x + self.down(self.middle(self.up(x)).tanh())


class Net(nn.Module):
    """Three blocks, which become units, and a head. `body` replaces the forward pass."""

    def __init__(self, body=None, block=Block, **parts):
        super().__init__()
        self.body = body
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.head = nn.Linear(8, 2)
        for name, part in parts.items():
            setattr(self, name, part)

    def features(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x, owner=None):
        return self.body(self, x, owner) if self.body else self.head(self.features(x))

    def evaluate(self, batch):
        output = self(batch.x, batch.owner)
        return output[0] if isinstance(output, tuple) else output


def by_owner(path):
    """Make a body that takes each rank's rows along `path(net, rows, rank)`."""
    return lambda net, x, owner: torch.cat(
        [path(net, x[owner == rank], rank) for rank in owner.unique().tolist()]
    )


def loss_of(model, batch):
    return F.mse_loss(model(batch.x, batch.owner), batch.y)


def sgd(model):
    return SGD(model.parameters(), 0.03, momentum=0.5, weight_decay=0.1)


def train(run, model, optimizer=None, loss=loss_of, before=None, between=None, after=None):
    optimizer = optimizer or sgd(model)
    for step, batch in run.steps():
        if before:
            before(step)
        optimizer.zero_grad()
        loss(model, batch).backward()
        if between:
            between(step)
        optimizer.step()
        if after:
            after(step)


def no_sync(model, is_on=True):
    return model.no_sync() if is_on and hasattr(model, "no_sync") else contextlib.nullcontext()


def with_batch_norm():
    return Block(nn.BatchNorm1d(7))


@program
def nothing_unusual(run):
    train(run, run.wrap(Net()))


# Ranks take different paths.


@program
def two_heads(run):
    path = by_owner(lambda net, x, rank: (net.other if rank else net.head)(net.features(x)))
    train(run, run.wrap(Net(path, other=nn.Linear(8, 2))))


@program
def two_heads_that_are_units(run):
    path = by_owner(lambda net, x, rank: net.head(net.towers[rank % 2](net.features(x))))
    train(run, run.wrap(Net(path, towers=nn.ModuleList([Block(), Block()]))))


def dropping(run):
    def path(net, x, rank):
        for index, block in enumerate(net.blocks):
            x = x if index == (rank + run.step // 3) % 3 else block(x)
        return net.head(x)

    return by_owner(path)


@program
def layer_drop(run):
    train(run, run.wrap(Net(dropping(run))))


@program
def blocks_in_another_order(run):
    def path(net, x, rank):
        for block in net.blocks[:: -1 if rank else 1]:
            x = block(x)
        return net.head(x)

    train(run, run.wrap(Net(by_owner(path))))


@program
def a_block_repeated_unequally_often(run):
    def path(net, x, rank):
        for _ in range(1 + (rank + run.step) % 3):
            x = net.blocks[0](x)
        return net.head(net.blocks[1](x))

    train(run, run.wrap(Net(by_owner(path))))


@program
def routed_experts(run):
    def body(net, x, owner):
        gates, output = net.router(x).softmax(-1), torch.zeros_like(x)
        choices = (owner + (x[:, 0] > 1)) % 3
        for choice in choices.unique().tolist():
            rows = choices == choice
            output[rows] = net.blocks[choice](x[rows]) * gates[rows, choice, None]
        return net.head(output)

    train(run, run.wrap(Net(body, router=nn.Linear(8, 3))))


@program
def a_layer_that_no_rank_uses_gets_no_weight_decay(run):
    def block():
        made = Block()
        made.spare = nn.Linear(8, 8)
        return made

    train(run, run.wrap(Net(block=block, spare=nn.Linear(8, 8))))


@program
def one_rank_has_no_labels_and_only_steps(run):
    model = run.wrap(Net())
    optimizer = sgd(model)
    for step, (x, y, owner) in run.steps():
        optimizer.zero_grad()
        labelled = owner != (1 if step % 2 else -1)
        if labelled.any():
            ((model(x[labelled]) - y[labelled]).square().sum() / len(x)).backward()
        optimizer.step()


@program(refused_under=BOTH, error="skip a step on all", onset=2)
def one_rank_skips_a_batch(run):
    model = run.wrap(Net())
    optimizer = sgd(model)
    for step, batch in run.steps():
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        if step != 2 or run.is_first:
            loss.backward()
            optimizer.step()


@program
def rollouts_of_unequal_length(run):
    def loss(model, batch):
        total = 0
        for rank in run.owners:
            x, y = batch.x[batch.owner == rank], batch.y[batch.owner == rank]
            total += sum(F.mse_loss(model(x / n), y) for n in range(1, 2 + (rank + run.step) % 3))
        return total / len(run.owners) / 2

    train(run, run.wrap(Net()), loss=loss)


@program(refused_under=BOTH, error="equally many batches", onset=5)
def one_rank_has_more_batches(run):
    model = run.wrap(Net())
    optimizer = sgd(model)
    for step, batch in run.steps():
        if step < 5 or run.is_first:
            loss_of(model, batch).backward()
            optimizer.step()
    run.barrier()


@program
def only_the_first_rank_evaluates(run):
    model, losses = run.wrap(Net(block=with_batch_norm)), {}

    def evaluate(step):
        if run.is_first:
            with torch.no_grad():
                losses[str(step)] = model.eval()(torch.ones(3, 8))
            model.train()
        if step % 2:
            run.barrier()

    train(run, model, after=evaluate)
    return losses


@program
def evaluation_sets_of_unequal_length(run):
    model = run.wrap(Net())

    def evaluate(step):
        with torch.inference_mode():
            total = sum(model(torch.ones(2, 8)).sum().item() for _ in range(1 + run.owners[0]))
        run.mean(total)

    train(run, model, before=evaluate)


def with_saliency(run, probe):
    model, maps = run.wrap(Net()), {}

    def explain(step):
        if run.is_first and step in (2, 3):
            x = torch.ones(1, 8, requires_grad=True)
            maps[str(step)] = probe(model.eval()(x).sum(), x)
            model.train().zero_grad()

    train(run, model, after=explain)
    return maps


@program
def a_saliency_map_on_the_first_rank(run):
    return with_saliency(run, lambda output, x: torch.autograd.grad(output, x)[0])


@program(refused_under=BOTH, error="torch.autograd.grad(output, x)", onset=2)
def a_saliency_map_by_backward_on_the_first_rank(run):
    return with_saliency(run, lambda output, x: output.backward() or x.grad)


@program
def the_first_rank_evaluates_weights_that_all_have_swapped(run):
    net, seen = Net(), {}

    @torch.no_grad()
    def evaluate(step):
        for factor in (2, 0.5):
            for parameter in net.parameters():
                parameter.mul_(factor)
            if run.is_first:
                seen[f"{step} {factor}"] = net(torch.ones(8))
        if run.is_first:
            seen[f"logs {step}"] = net.head.weight.abs().add_(1).log_().mean()

    train(run, run.wrap(net), after=evaluate)
    return seen


# When the optimizer is made, and what it trains.


@program
def optimizer_before_wrapping(run):
    net = Net()
    optimizer, parameters = (
        torch.optim.Adagrad(net.parameters(), 0.01, eps=0.1),
        [*net.parameters()],
    )
    train(run, run.wrap(net), optimizer, between=lambda _: clip_grad_norm_(parameters, 0.5))


@program
def unfreezing(run):
    net = Net()
    net.blocks.requires_grad_(False)
    train(run, run.wrap(net), before=lambda step: net.blocks.requires_grad_(step >= 2))


@program
def unfreezing_into_a_new_group(run):
    net = Net().requires_grad_(False)
    model = run.wrap(net)
    optimizer = sgd(net.head.requires_grad_(True))

    def unfreeze(step):
        if step == 2:
            optimizer.add_param_group({"params": net.blocks.requires_grad_(True).parameters()})

    train(run, model, optimizer, before=unfreeze)


@program
def freezing_in_turns(run):
    net = Net()

    def freeze(step):
        for index, block in enumerate(net.blocks):
            block.up.requires_grad_(index == step % 3)

    train(run, run.wrap(net), before=freeze)


@program
def a_head_replaced_after_wrapping(run):
    net = Net()
    model = run.wrap(net)
    torch.manual_seed(run.owners[0])
    net.head = nn.Linear(8, 2)
    train(run, model, between=lambda _: clip_grad_norm_(model.parameters(), 0.5))


@program
def a_parameter_made_from_another_after_wrapping(run):
    net = Net()
    model = run.wrap(net)
    net.blocks[1].up.weight = nn.Parameter(net.blocks[0].up.weight.data.clone())
    train(run, model)


@program
def parameters_replaced_in_the_model_and_its_optimizer(run):
    net = Net()
    optimizer = sgd(run.wrap(net))

    def replace(step):
        parameters = optimizer.param_groups[0]["params"]
        parameters[-1] = net.head.bias = nn.Parameter(torch.full((2,), step / 10))

    loss = lambda _, b: F.mse_loss(net.head(net.features(b.x)) if run.step < 3 else net(b.x), b.y)
    train(run, net, optimizer, loss, before=replace)


@program
def a_temperature_outside_the_model(run):
    model, scale = run.wrap(Net()), nn.Parameter(torch.ones(2))
    optimizer = SGD([*model.parameters(), scale], 0.03)
    train(run, model, optimizer, lambda model, b: F.mse_loss(model(b.x) * scale, b.y))
    return {"scale": scale - 1}


@program(refused_under=BOTH, error="in no wrapped model", onset=1)
def a_second_model_that_is_not_wrapped(run):
    model, critic = run.wrap(Net()), nn.Linear(2, 2)
    own = sgd(critic)
    loss = lambda model, b: F.mse_loss(critic(model(b.x)), b.y)
    train(run, model, loss=loss, before=lambda _: own.zero_grad(), after=lambda _: own.step())


@program(refused_under=BOTH, error="in no wrapped model")
def a_prompt_for_a_frozen_model(run):
    model, prompt = run.wrap(Net().requires_grad_(False)), nn.Parameter(torch.zeros(8))
    loss = lambda model, b: F.mse_loss(model(b.x + prompt), b.y)
    train(run, model, SGD([prompt], 0.03), loss, after=lambda _: run.barrier())
    return {"prompt": prompt}


@program
def two_models_that_share_an_encoder(run):
    encoder, layer = Net(), nn.Linear(2, 2)
    models = [run.wrap(nn.Sequential(encoder, layer, nn.Linear(2, 2))) for _ in range(2)]
    for model in (*models, models[0]):
        train(run, model, loss=lambda model, b: F.mse_loss(model(b.x), b.y))


@program
def an_attack_with_its_own_optimizer(run):
    def loss(model, batch):
        noise = nn.Parameter(torch.zeros_like(batch.x))
        attack = SGD([noise], 0.01, maximize=True)
        for _ in range(2):
            (noise.grad,) = torch.autograd.grad(model(batch.x + noise).sum(), noise)
            attack.step()
        return F.mse_loss(model(batch.x + noise.detach()), batch.y)

    train(run, run.wrap(Net()), loss=loss)


@program
def adversarial_pair(run):
    generator, critic = run.wrap(Net()), run.wrap(nn.Sequential(nn.Linear(2, 8), Net()))
    optimizers = sgd(generator), sgd(critic)
    for _, batch in run.steps():
        fake = generator(batch.x)
        optimizers[1].zero_grad()
        F.softplus(-critic(batch.y)).mean().backward()
        F.softplus(critic(fake.detach())).mean().backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        F.softplus(-critic.requires_grad_(False)(fake)).mean().backward()
        critic.requires_grad_(True)
        optimizers[0].step()


@program(tolerance=0.01)
def adamw_with_groups_and_a_schedule(run):
    model = run.wrap(Net(scale=nn.Parameter(torch.tensor(1.0))))
    groups = [[p for p in model.parameters() if (p.ndim > 1) == is_matrix] for is_matrix in (0, 1)]
    optimizer = AdamW([{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}], eps=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=10)
    train(run, model, optimizer, after=lambda _: schedule.step())


@program
def an_optimizers_state_logged_and_reset(run):
    net, seen = Net(), {}
    optimizer = sgd(model := run.wrap(net))

    def inspect(step):
        momentum = optimizer.state[net.blocks[0].up.weight]["momentum_buffer"]
        if run.is_first:
            seen[str(step)] = torch.tensor([momentum.norm().item(), momentum.max().item()])
        momentum[step] = 0

    train(run, model, optimizer, after=inspect)
    return seen


@program
def adafactor(run):
    model = run.wrap(Net())
    train(run, model, torch.optim.Adafactor(model.parameters(), 0.02, eps=(0.01, 1e-3)))


class Lars(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            ratio = float(p.norm()) / (p.grad.norm().item() + 0.1)
            update = p.grad if p.ndim == 1 else p.grad + 0.1 * p.grad @ p.grad.T @ p.grad
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
            p.sub_(momentum.mul_(0.5).add_(update, alpha=ratio), alpha=0.02)


@program
def an_optimizer_with_norms_and_products(run):
    model = run.wrap(Net())
    train(run, model, Lars(model.parameters(), {}))


@program
def a_step_by_hand(run):
    model = run.wrap(Net())
    for step, batch in run.steps():
        model.zero_grad()
        loss_of(model, batch).backward()
        for parameter in model.parameters():
            if step % 2:
                parameter.data -= 0.03 * parameter.grad
            else:
                parameter.data = parameter.data - 0.03 * parameter.grad.data


@program
def sharpness_aware_steps(run):
    model = run.wrap(Net())
    optimizer = sgd(model)
    for _, batch in run.steps():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        with torch.no_grad():
            norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
            kept = [p.data.clone() for p in model.parameters()]
            for p in model.parameters():
                p.add_(p.grad * (0.3 / norm).to(p))
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        for p, old in zip(model.parameters(), kept, strict=True):
            p.data = old
        optimizer.step()


@program
def a_closure(run):
    model = run.wrap(Net())
    optimizer = sgd(model)
    for _, batch in run.steps():
        optimizer.zero_grad()
        optimizer.step(lambda batch=batch: loss_of(model, batch).backward())


@program(tolerance=0.01)
def a_line_search(run):
    model = run.wrap(Net(), dtype="fp32")
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, run.batch(0))).backward()
        return loss

    return {"loss": optimizer.step(closure)}


@program
def steps_inside_the_backward_pass(run):
    model = run.wrap(Net())
    optimizers = {parameter: SGD([parameter], 0.03) for parameter in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for _, batch in run.steps():
        loss_of(model, batch).backward()


@program(refused_under=BOTH, error="ezpz.all_reduce(loss", onset=1)
def a_schedule_that_follows_each_ranks_own_loss(run):
    model = run.wrap(Net())
    optimizer = sgd(model)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

    def adapt(step):
        for loss in (1.0, 0.5 + run.owners[0]):
            schedule.step(loss)

    train(run, model, optimizer, after=adapt)


@program
def a_loss_scaler_and_an_overflow_on_one_rank(run):
    model = run.wrap(Net())
    optimizer = sgd(model)
    scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=64)
    for step, batch in run.steps():
        optimizer.zero_grad()
        overflows = step == 2 and 1 in run.owners
        scaler.scale(loss_of(model, batch) * (torch.inf if overflows else 1)).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return {"scale": scaler.get_scale()}


# Gradients.


@program
def accumulation_with_a_layer_in_one_micro_batch(run):
    def body(net, x, extra):
        return net.head(net.features(net.extra[0](x) if extra is True else x))

    model = run.wrap(Net(body, extra=nn.ModuleList([Block()])))
    optimizer = sgd(model)
    for step, batch in run.steps():
        optimizer.zero_grad()
        for micro in range(3):
            with no_sync(model, micro < 2):
                F.mse_loss(model(batch.x * (micro + 1) / 3, micro == step % 3), batch.y).backward()
        optimizer.step()


@program
def accumulation_that_is_cut_short_or_dropped(run):
    model = run.wrap(Net())
    optimizer = sgd(model)
    for step, batch in run.steps():
        optimizer.zero_grad()
        with no_sync(model, step % 3 < 2):
            loss_of(model, batch).backward()
        if step % 3:
            optimizer.step()


@program
def unequally_many_micro_batches(run):
    model = run.wrap(Net())
    optimizer = sgd(model)
    for _, (x, y, owner) in run.steps():
        optimizer.zero_grad()
        rows = torch.arange(len(x)).chunk(2 if owner[0] else 4)
        for index, part in enumerate(rows):
            with no_sync(model, index < len(rows) - 1):
                (F.mse_loss(model(x[part]), y[part]) / len(rows)).backward()
        optimizer.step()


@program
def clipping_and_logging_the_norm(run):
    model, norms = run.wrap(Net()), {}

    def clip(step):
        if run.is_first:
            norms[f"head {step}"] = model.get_parameter(named_head).grad.norm().item()
        norm = clip_grad_norm_(model.parameters(), 0.5, 2 if step % 2 else torch.inf)
        if run.is_first:
            norms[f"all {step}"] = norm.item()

    named_head = next(name for name, _ in model.named_parameters() if "head" in name)
    train(run, model, between=clip)
    return norms


@program
def clipping_by_hand(run):
    model = run.wrap(Net())

    def clip(_):
        norm = sum(p.grad.data.norm(2).item() ** 2 for p in model.parameters()) ** 0.5
        if not any(torch.isnan(p.grad).any() for p in model.parameters()):
            for parameter in model.parameters():
                parameter.grad.mul_(0.5 / norm).clamp_(-0.1, 0.1)

    train(run, model, between=clip)


@program
def masked_gradients(run):
    net, mask = Net(), torch.arange(8) % 2
    net.blocks[0].up.weight.register_hook(lambda gradient: gradient * mask)
    model = run.wrap(net)
    net.blocks[1].up.weight.register_hook(lambda gradient: gradient * (1 - mask))

    def zero_rows(_):
        net.head.weight.grad[1] = 0
        net.blocks[2].up.weight.grad.data[4:].zero_()
        net.blocks[2].down.bias.grad *= mask

    train(run, model, between=zero_rows)


@program(refused_under=BOTH, error="ranks")
def gradients_divided_by_each_ranks_own_count(run):
    model = run.wrap(Net())

    def divide(_):
        for parameter in model.parameters():
            parameter.grad /= 1 + run.owners[0]

    train(run, model, between=divide)


@program(refused_under=BOTH, error="same random numbers")
def noise_with_each_ranks_own_seed(run):
    model = run.wrap(Net())
    torch.manual_seed(run.owners[0])

    def shake(_):
        for parameter in model.parameters():
            parameter.data.add_(torch.randn(parameter.shape), alpha=1e-3)

    train(run, model, after=shake)


@program
def gradients_averaged_by_hand_as_well(run):
    model = run.wrap(Net())

    def average(_):
        for parameter in model.parameters() if run.is_split else ():
            torch.distributed.all_reduce(parameter.grad.data)
            parameter.grad.data /= run.parts

    train(run, model, between=average)


@program
def gradient_penalty(run):
    def loss(model, batch):
        output = model(batch.x.requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), batch.x, create_graph=True)
        return F.mse_loss(output, batch.y) + slope.square().sum(1).mean()

    train(run, run.wrap(Net()), loss=loss)


@program
def forces_as_gradients_inside_forward(run):
    def body(net, x, _):
        with torch.enable_grad():
            energy = net.features(x := x.detach().requires_grad_()).tanh().sum()
            (forces,) = torch.autograd.grad(energy, x, create_graph=net.training)
        return net.head(forces)

    train(run, run.wrap(Net(body)))


@program
def two_losses_with_one_graph(run):
    model = run.wrap(Net(lambda net, x, _: (net.head(h := net.features(x)), h)))
    optimizer = sgd(model)
    for _, batch in run.steps():
        optimizer.zero_grad()
        output, hidden = model(batch.x)
        hidden.square().mean().backward(retain_graph=True)
        F.mse_loss(output, batch.y).backward()
        optimizer.step()


@program
def two_views_and_one_backward(run):
    loss = lambda model, b: F.mse_loss(model(b.x) + model(b.x.flip(1)), b.y)
    train(run, run.wrap(Net(block=with_batch_norm)), loss=loss)


@program
def meta_learning(run):
    net = Net()

    def loss(model, batch):
        total, parameters = 0, dict(net.named_parameters())
        for rank in run.owners:
            x, y = batch.x[batch.owner == rank], batch.y[batch.owner == rank]
            inner = F.mse_loss(net(x[:2]), y[:2])
            slopes = torch.autograd.grad(inner, [*parameters.values()], create_graph=True)
            fast = {n: p - 0.02 * g for (n, p), g in zip(parameters.items(), slopes, strict=True)}
            total += F.mse_loss(torch.func.functional_call(net, fast, x[2:]), y[2:])
        return total / len(run.owners)

    train(run, run.wrap(net), loss=loss)


def adaptive_loss_weight(run, **options):
    net = Net()

    def loss(model, batch):
        output = model(batch.x)
        losses = F.mse_loss(output, batch.y), output[:, 0].sin().mean()
        slopes = [torch.autograd.grad(one, net.head.weight, retain_graph=True)[0] for one in losses]
        return losses[0] + losses[1] * slopes[0].norm() / (slopes[1].norm() + 1)

    train(run, run.wrap(net, **options), loss=loss)


@program(refused_under=BOTH, error="autograd_grad='mean'")
def a_loss_weighted_by_gradients(run):
    adaptive_loss_weight(run)


@program
def a_loss_weighted_by_mean_gradients(run):
    adaptive_loss_weight(run, autograd_grad="mean")


@program(refused_under=BOTH, error="own batch", onset=1)
def each_ranks_own_gradients_set_by_hand(run):
    model = run.wrap(Net(), autograd_grad="local")
    optimizer, parameters = sgd(model), [*model.parameters()]
    for _, batch in run.steps():
        gradients = torch.autograd.grad(loss_of(model, batch), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()


def checkpointed(is_reentrant):
    def body(net, x, _):
        x = x.detach().requires_grad_()
        for block in (*net.blocks, net.blocks[0]):
            x = checkpoint(block, x, use_reentrant=is_reentrant)
        return checkpoint(net.head, x, use_reentrant=is_reentrant)

    return body


@program
def activation_checkpointing(run):
    train(run, run.wrap(Net(checkpointed(False), with_batch_norm)))


@program
def reentrant_checkpointing_of_a_shared_block(run):
    train(run, run.wrap(Net(checkpointed(True), with_batch_norm)))


@program
def an_error_that_all_ranks_catch(run):
    class Fails(nn.Module):
        def forward(self, x):
            if run.step == 1:
                raise torch.OutOfMemoryError
            if run.step == 3 and x.requires_grad:
                x.register_hook(lambda _: self.fail())
            return x

        def fail(self):
            raise torch.OutOfMemoryError

    net = Net()
    net.blocks[1].middle = Fails()
    model = run.wrap(net)
    optimizer = sgd(model)
    for _, batch in run.steps():
        with contextlib.suppress(torch.OutOfMemoryError):
            loss_of(model, batch).backward()
            optimizer.step()
        optimizer.zero_grad()


# Weights that are used outside their own module's call.


@program
def a_penalty_on_the_weights(run):
    def loss(model, batch):
        penalty = sum(p.square().sum() + p.abs().sum() for p in model.parameters())
        return loss_of(model, batch) + 0.05 * penalty

    train(run, run.wrap(Net()), loss=loss)


@program
def a_method_in_place_of_forward(run):
    net = Net()
    train(run, run.wrap(net), loss=lambda _, b: F.mse_loss(net.head(net.features(b.x)), b.y))


@program
def a_loss_that_reads_the_heads_weight(run):
    net = Net(lambda net, x, _: net.features(x))
    loss = lambda model, b: F.mse_loss(F.linear(model(b.x), net.head.weight), b.y)
    train(run, run.wrap(net), loss=loss)


@program
def a_parent_that_reads_a_blocks_weight(run):
    body = lambda net, x, _: net.features(x) @ net.blocks[0].up.weight.T[:, :2]
    train(run, run.wrap(Net(body)))


@program
def tied_weights_and_a_scalar(run):
    def body(net, x, _):
        hidden = net.features(net.embedding((x[:, 0] * 2).long() % 9))
        return net.output(hidden)[:, :2] * net.scale.exp() / 8

    net = Net(body, embedding=nn.Embedding(9, 8), output=nn.Linear(8, 9, bias=False))
    net.output.weight, net.scale = net.embedding.weight, nn.Parameter(torch.zeros(()))
    net.blocks[2].up.weight = net.blocks[0].up.weight
    train(run, run.wrap(net))


@program
def a_distribution_as_the_output(run):
    class Policy(Block):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1.0)

    def body(net, x, _):
        mean = net.head(net.policy[0](net.features(x)).mean)
        return torch.distributions.Normal(mean, net.log_std.exp())

    net = Net(body, policy=nn.ModuleList([Policy()]), log_std=nn.Parameter(torch.zeros(2)))
    net.evaluate = lambda batch: net(batch.x).mean
    train(run, run.wrap(net), loss=lambda model, b: -model(b.x).log_prob(b.y).mean())


@program
def an_auxiliary_loss_kept_on_a_block(run):
    class Probed(Block):
        def forward(self, x):
            output = super().forward(x)
            self.auxiliary = self.up(output).square().mean()
            return output

    net = Net(block=Probed)
    loss = lambda model, b: loss_of(model, b) + sum(block.auxiliary for block in net.blocks)
    train(run, run.wrap(net), loss=loss)


@program
def a_loss_on_features_that_a_hook_took(run):
    net, taken = Net(), {}
    net.blocks[1].middle.register_forward_hook(lambda _, __, output: taken.update(hidden=output))

    def loss(model, batch):
        model(batch.x)
        return F.mse_loss(taken["hidden"][:, :2].float(), batch.y)

    train(run, run.wrap(net), loss=loss)


@program
def operations_in_place_on_outputs(run):
    layers = nn.Sequential(nn.Linear(8, 8), nn.ELU(inplace=True), nn.Linear(8, 2))
    loss = lambda model, b: F.mse_loss(model(b.x.view(2, -1, 8)).mul_(2).view(-1, 2), b.y)
    train(run, run.wrap(layers), loss=loss)


# Weights that the program changes itself.


def with_teacher(update):
    def body(net, x, _):
        if net.training:
            with torch.no_grad():
                for student, teacher in ((net.head, net.teacher), (net.blocks[0], net.blocks[1])):
                    for new, old in zip(student.parameters(), teacher.parameters(), strict=True):
                        update(old, new)
        return net.head(hidden := net.features(x)) - net.teacher(hidden) / 2

    net = Net(body, teacher=nn.Linear(8, 2).requires_grad_(False))
    net.blocks[1].requires_grad_(False)
    return net


@program
def a_momentum_teacher_assigned_in_forward(run):
    update = lambda old, new: setattr(old, "data", 0.7 * old.data + 0.3 * new.data)
    train(run, run.wrap(with_teacher(update)))


@program(tolerance=0.25)
def a_slow_teacher_updated_in_place_in_forward(run):
    update = lambda old, new: old.data.mul_(0.998).add_(new.data, alpha=0.002)
    train(run, run.wrap(with_teacher(update)))


@program
def a_target_network_copied_before_wrapping_with_each_ranks_seed(run):
    torch.manual_seed(run.owners[0])
    body = lambda net, x, _: net.head(net.features((x @ net.fourier + net.phase)[:, net.order]))
    net = Net(body, fourier=torch.randn(8, 8) / 3, order=torch.randperm(8))
    net.register_buffer("phase", torch.rand(8))
    target, shadow = copy.deepcopy(net).requires_grad_(False), net.head.weight.detach().clone()
    train(run, run.wrap(net), loss=lambda model, b: F.mse_loss(model(b.x), target(b.x.flip(1))))
    return {"shadow": shadow}


@program(refused_under=BOTH, error="give that model to wrap_model too", onset=1)
def a_teacher_with_batch_norm_that_is_not_wrapped(run):
    model, teacher = run.wrap(Net(block=with_batch_norm)), Net(block=with_batch_norm)
    train(run, model, loss=lambda model, b: F.mse_loss(model(b.x), teacher(b.x).detach()))


@program
def a_mean_teacher_with_batch_norm(run):
    model = run.wrap(Net(block=with_batch_norm))
    teacher = copy.deepcopy(model).requires_grad_(False)
    train(run, model, loss=lambda model, b: F.mse_loss(model(b.x), teacher(b.x.flip(1))))
    return {"teacher": teacher.eval()(torch.ones(2, 8))}


@program
def a_teacher_that_is_wrapped_too(run):
    net = Net()
    twin = copy.deepcopy(net).requires_grad_(False)
    model, teacher = run.wrap(net), run.wrap(twin, reshard_after_forward=False)

    def loss(model, batch):
        with torch.no_grad():
            target = teacher(batch.x.flip(1))
        return F.mse_loss(model(batch.x), batch.y + target)

    def follow(_):
        for old, new in zip(teacher.parameters(), model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.5)

    train(run, model, loss=loss, after=follow)


@program
def an_average_that_is_a_copy_of_the_wrapped_model(run):
    model = run.wrap(Net(block=with_batch_norm), reshard_after_forward=False)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))

    def update(step):
        model(run.batch(step).x)  # With no backward pass, so the weights stay gathered.
        average.update_parameters(model)

    train(run, model, after=update)
    return {"average": average.eval()(torch.ones(2, 8))}


@program
def an_average_on_the_first_rank_through_state_dicts(run):
    net = Net()
    average = copy.deepcopy(net)

    @torch.no_grad()
    def update(_):
        if run.is_first:
            pairs = zip(average.state_dict().values(), net.state_dict().values(), strict=True)
            for old, new in pairs:
                old.copy_(0.5 * old + 0.5 * new)

    train(run, run.wrap(net), after=update)
    return {"average": average(torch.ones(2, 8))} if run.is_first else {}


@program
def weights_swapped_for_an_evaluation(run):
    model, outputs = run.wrap(Net()), {}
    shadows = [parameter.data.clone() for parameter in model.parameters()]

    def evaluate(step):
        kept = [parameter.data for parameter in model.parameters()]
        for parameter, shadow in zip(model.parameters(), shadows, strict=True):
            parameter.data = shadow.lerp_(parameter.data, 0.3)
        with torch.no_grad():
            outputs[str(step)] = model(torch.ones(2, 8))
        for parameter, values in zip(model.parameters(), kept, strict=True):
            parameter.data = values

    train(run, model, after=evaluate)
    return outputs


@program
def an_average_swapped_in_and_saved_by_one(run):
    model = run.wrap(Net())
    averages = [[p.detach().clone() for p in model.parameters()] for _ in range(2)]

    def update(_):
        for index, parameter in enumerate(model.parameters()):
            averages[0][index].lerp_(parameter.detach(), 0.5)
            averages[1][index] = 0.8 * averages[1][index] + 0.2 * parameter.data
            averages[0][index].data, parameter.data = parameter.data, averages[0][index].data

    train(run, model, after=update)
    if run.is_first:
        torch.save(averages, run.file("averages"))
    run.barrier()
    first, second = torch.load(run.file("averages"))
    return {str(key): value for key, value in enumerate(first + second)}


@program
def a_flat_vector_that_the_weights_are_views_of(run):
    model = run.wrap(Net())
    vector = nn.utils.parameters_to_vector(model.parameters()).detach().clone()
    nn.utils.vector_to_parameters(vector, model.parameters())
    for _, batch in run.steps():
        model.zero_grad()
        loss_of(model, batch).backward()
        vector -= 0.03 * torch.cat([p.grad.flatten() for p in model.parameters()])


@program
def reductions_and_views_of_gradients(run):
    net, seen = Net(gain=nn.Parameter(torch.ones(1))), {}

    def rescale(step):
        gradient = net.blocks[0].up.weight.grad.clone()
        top, bottom = gradient[:3], gradient[3:]
        top.mul_(2), bottom.mul_(0.5)
        root = square = gradient.square() + 1
        for _ in range(20):
            root = (root + square / root) / 2
        net.blocks[0].up.weight.grad = gradient / root / (1 + gradient.norm(dim=0))
        seen[f"sums {step}"] = gradient.sum(dim=0) + gradient.sum(1, keepdim=True)
        seen[f"counts {step}"] = net.head.weight.data.norm(p=0) + net.gain.data.isfinite().all()

    train(run, run.wrap(net), between=rescale)
    return seen


@program(refused_under=("fsdp",), error="the same Parameter")
def weights_tied_through_their_memory(run):
    net = Net()
    net.blocks[1].up.weight.data = net.blocks[0].up.weight.data
    train(run, run.wrap(net))


@program
def constraints_after_each_step(run):
    net, mask = Net(), torch.arange(56).view(7, 8) % 3 > 0
    model = run.wrap(net)
    flat = net.blocks[2].down.weight.data.view(-1)

    @torch.no_grad()
    def constrain(_):
        net.head.weight.copy_(F.normalize(net.head.weight, dim=0) / 2)
        net.blocks[0].up.weight.mul_(mask)
        net.blocks[1].up.weight[5] = 0.25
        flat[::3] *= 0.5
        net.blocks[1].down.weight.data.renorm_(2, 0, 0.4)

    train(run, model, after=constrain)


@program
def initialised_again_after_wrapping(run):
    net = Net()
    model = run.wrap(net)
    nn.init.trunc_normal_(net.head.weight, std=0.1)
    nn.init.orthogonal_(net.blocks[0].up.weight)
    net.blocks[1].down.reset_parameters()
    train(run, model)


@program
def initialised_by_type_after_wrapping(run):
    def initialise(module):
        if type(module) is nn.Linear:
            nn.init.constant_(module.weight, 0.1)

    train(
        run,
        run.wrap(nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 2))).apply(initialise),
        loss=lambda model, b: F.mse_loss(model(b.x), b.y),
    )


@program(refused_under=BOTH, error="ranks")
def weights_loaded_on_the_first_rank_alone(run):
    net, other = Net(), Net()
    model = run.wrap(net)
    if run.is_first:
        net.load_state_dict(other.state_dict())
    train(run, model)


@program(refused_under=BOTH, error="own batch")
def initialised_from_each_ranks_first_batch(run):
    def body(net, x, _):
        if run.step == 0:
            net.shift.data.copy_(-x.mean(0))
        return net.head(net.features(x + net.shift))

    train(run, run.wrap(Net(body, shift=nn.Parameter(torch.zeros(8)))))


@program
def pruning_and_parametrizations(run):
    net = Net()
    parametrizations.weight_norm(net.blocks[0].up)
    parametrizations.spectral_norm(net.blocks[1].up)
    prune.l1_unstructured(net.blocks[2].up, "weight", 0.5)
    model = run.wrap(net)
    prune.l1_unstructured(net.head, "weight", 0.25)
    train(run, model)
    prune.remove(net.head, "weight")
    prune.remove(net.blocks[2].up, "weight")
    parametrize.remove_parametrizations(net.blocks[1].up, "weight")
    train(run, model)


# Buffers.


@program
def batch_norm(run):
    class Activated(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).tanh()

    def body(net, x, _):
        images = net.norm(net.conv(x.view(-1, 2, 2, 2).contiguous(memory_format=last)))
        return net.head(net.features(net.instance(images).flatten(1)))

    last, instance = torch.channels_last, nn.InstanceNorm2d(2, eps=0.1, track_running_stats=True)
    parts = {"conv": nn.Conv2d(2, 2, 3, padding=1), "norm": Activated(2, momentum=None)}
    train(
        run, run.wrap(Net(body, with_batch_norm, instance=instance, **parts).to(memory_format=last))
    )


@program
def batch_norm_as_a_function(run):
    class Functional(nn.Module):
        def forward(self, x):
            return F.batch_norm(x, None, None, training=True)

    train(run, run.wrap(Net(block=lambda: Block(Functional()))))


@program
def batch_norm_in_a_block_that_some_ranks_skip(run):
    def body(net, x, owner):
        for index, block in enumerate(net.blocks):
            if (rows := owner != (index + run.step) % 3).any():
                x = x.index_put((rows,), block(x[rows]).to(x.dtype))
        return net.head(x)

    train(run, run.wrap(Net(body, with_batch_norm)))


@program
def a_gradient_penalty_through_batch_norm(run):
    def loss(model, batch):
        output = model(batch.x.requires_grad_())
        (slope,) = torch.autograd.grad(output.square().sum(), batch.x, create_graph=True)
        return F.mse_loss(output, batch.y) + slope.square().mean() / 10

    train(run, run.wrap(Net(block=with_batch_norm)), loss=loss)


def with_running_statistics():
    def body(net, x, _):
        output = net.head(net.features(x - net.centre))
        if net.training:
            net.centre = 0.5 * net.centre + 0.5 * x.mean(0)
            net.seen += len(x)
            net.peak.copy_(torch.maximum(net.peak, x.amax(0)))
        return output

    net = Net(body)
    for name, start in (
        ("centre", torch.zeros(8)),
        ("seen", torch.tensor(0)),
        ("peak", torch.zeros(8)),
    ):
        net.register_buffer(name, start)
    return net


@program(refused_under=BOTH, error="buffers={'centre': 'mean'}")
def running_statistics_of_its_own(run):
    train(run, run.wrap(with_running_statistics()))


@program
def running_statistics_with_rules(run):
    rules = {"centre": "mean", "seen": "sum", "p*": "max"}
    train(run, run.wrap(with_running_statistics(), buffers=rules))


@program
def a_cache_that_grows_on_some_ranks(run):
    def body(net, x, owner):
        if len(net.table) < (length := 2 + int(owner.max()) + run.step):
            net.table = torch.arange(length).sin()
        return net.head(net.features(x + net.table[owner + run.step, None]))

    net = Net(body)
    net.register_buffer("table", torch.zeros(1), persistent=False)
    train(run, run.wrap(net))


# Types.


@program
def time_steps_that_need_their_digits(run):
    class Timed(Block):
        def __init__(self):
            super().__init__()
            self.frequencies = nn.Parameter(torch.rand(8) + 1, requires_grad=False)

        def forward(self, x, time):
            return super().forward(x + (time * self.frequencies).sin())

    def body(net, x, _):
        time, x = x[:, :1], x[:, 1:].sin()
        for block in net.blocks:
            x = block(F.pad(x, (0, 8 - x.shape[1])), time)
        return net.head(x)

    net = Net(body, Timed)
    net.evaluate = lambda batch: net((batch.x * 300).round())
    train(run, run.wrap(net), loss=lambda model, b: F.mse_loss(model((b.x * 300).round()), b.y))


def trained_from_16_bits(run, frozen_steps):
    """The plain process is the one that does not round its updates away: it has fp32 weights."""
    net = Net(block=lambda: Block(nn.LayerNorm(7))).bfloat16()
    dtype = torch.bfloat16 if run.options else torch.float32
    net.blocks.requires_grad_(not frozen_steps)
    net.evaluate = lambda batch: net(batch.x.to(dtype))
    model = run.wrap(net.to(dtype))
    start = [parameter.detach().float().clone() for parameter in model.parameters()]
    loss = lambda model, b: F.mse_loss(model(b.x.to(dtype)).float(), b.y)
    unfreeze = lambda step: net.blocks.requires_grad_(step >= frozen_steps)
    train(run, model, AdamW(model.parameters(), 1e-5, eps=0.01), loss, before=unfreeze)
    moves = zip(model.parameters(), start, strict=True)
    return {f"move {index}": (new.detach() - old) * 1e5 for index, (new, old) in enumerate(moves)}


@program(tolerance=0.12)
def weights_loaded_in_bf16(run):
    return trained_from_16_bits(run, 0)


@program(tolerance=0.12)
def weights_loaded_in_bf16_and_unfrozen_later(run):
    return trained_from_16_bits(run, 2)


@program
def recycling_without_gradients_first(run):
    def body(net, x, _):
        with torch.no_grad():
            first = net.features(x @ net.mixing)
        return net.head(net.features((x + first / 4) @ net.mixing))

    train(run, run.wrap(Net(body, mixing=nn.Parameter(torch.eye(8)))))


@program
def a_head_that_turns_autocast_off(run):
    def body(net, x, _):
        hidden = net.features(x)
        with torch.autocast(x.device.type, enabled=False):
            return net.head(hidden.float()) @ torch.eye(2)

    train(run, run.wrap(Net(body)))


@program
def double_precision(run):
    net = Net(block=with_batch_norm).double()
    net.evaluate = lambda batch: net(batch.x.double())
    train(run, run.wrap(net), loss=lambda model, b: F.mse_loss(model(b.x.double()), b.y.double()))


@program
def complex_weights(run):
    body = lambda net, x, _: net.head(net.features(torch.fft.irfft(torch.fft.rfft(x) * net.filter)))
    train(run, run.wrap(Net(body, filter=nn.Parameter(torch.ones(5, dtype=torch.cfloat)))))


@program
def recurrence_and_attention(run):
    def body(net, x, _):
        hidden, _ = net.recurrent(net.features(x).view(-1, 2, 4))
        return net.head(net.attention(hidden)[:, -1])

    attention = nn.TransformerEncoderLayer(8, 2, 8, 0, "gelu", batch_first=True)
    train(run, run.wrap(Net(body, recurrent=nn.RNN(4, 8, batch_first=True), attention=attention)))


@program(refused_under=("fsdp",), error="sparse=False")
def sparse_embeddings(run):
    body = lambda net, x, _: net.head(net.features(net.table((x[:, 0] * 2).long() % 9)))
    model = run.wrap(Net(body, table=nn.Embedding(9, 8, sparse=True)))
    train(run, model, SGD(model.parameters(), 0.03))


@program(refused_under=BOTH, error="renorm_")
def an_embedding_with_a_greatest_norm(run):
    body = lambda net, x, _: net.head(net.features(net.table((x[:, 0] * 2).long() % 9)))
    train(run, run.wrap(Net(body, table=nn.Embedding(9, 8, max_norm=1))))


@program
def compiled(run):
    net = Net(block=with_batch_norm)
    model = run.wrap(net)
    net.blocks[0].compile(backend="aot_eager")
    train(run, torch.compile(model, backend="aot_eager"))
    torch.compiler.reset()


@program
def compiled_before_wrapping(run):
    train(run, run.wrap(torch.compile(Net(), backend="aot_eager")))
    torch.compiler.reset()


# Saving and loading with torch's own calls.


@program
def saved_on_the_first_rank_and_resumed(run):
    net = Net()
    model = run.wrap(net)
    optimizer = sgd(model)

    def save_and_go_back(step):
        if step == 1 and run.is_first:
            torch.save([net.state_dict(), optimizer.state_dict()], run.file("first"))
        if step == 3:
            weights, state = torch.load(run.file("first"))
            Net().load_state_dict(weights)
            model.load_state_dict(weights, strict=False)
            optimizer.load_state_dict(state)

    train(run, model, optimizer, after=save_and_go_back)


@program
def saved_and_resumed_with_torchs_distributed_checkpoint(run):
    model = run.wrap(Net())
    optimizer, options = sgd(model), {"checkpoint_id": run.file("dcp"), "no_dist": not run.is_split}

    def save_and_go_back(step):
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        if step == 1:
            dcp.save(state, **options)
        if step == 3:
            dcp.load(state, **options)
            set_state_dict(
                model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
            )

    train(run, model, optimizer, after=save_and_go_back)
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


@program
def the_best_weights_kept_by_all_and_saved_by_one(run):
    net, kept = Net(), {}

    def keep(step):
        if step == 2:
            kept["best"] = copy.deepcopy(net.state_dict())
            kept["host"] = {name: value.cpu().clone() for name, value in net.state_dict().items()}

    train(run, run.wrap(net), after=keep)
    if run.is_first:
        torch.save([kept["host"], net.blocks[0]], run.file("best"))
    run.barrier()
    net.load_state_dict(kept["best"])
    weights, block = torch.load(run.file("best"), weights_only=False)
    return {**weights, "block": block.cpu()(torch.ones(8, device="cpu"))}
