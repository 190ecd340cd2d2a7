"""Time the steps of the one-step recipes beside a plain loop: python -m benchmarks.one_step

The plain loop is float32 PyTorch as a paper's script has it, and gets its batch for free.
robustgap's step includes reading and augmenting the batch.
"""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache

import torch
import torch.nn.functional as F

from benchmarks.training import DEVICE, FAST, STEPS_A_TURN, ratios, seconds
from robustgap import devices, models
from robustgap.config.compose import compose
from robustgap.config.runtime import Runtime
from robustgap.data.images import Images
from robustgap.models.memory_format import set_memory_format
from robustgap.planning import grid
from robustgap.training.compile import set_mode
from robustgap.training.optimizers import orthogonalize
from robustgap.training.step import Step

EPS, RATE = 8 / 255, 0.01
PARTS = "batch", "frozen copy", "update"


def plain_wong(model, x, y):
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, weight_decay=5e-4)

    def step():
        start = (x + torch.empty_like(x).uniform_(-EPS, EPS)).clamp(0, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(start), y), start)
        moved = (start.detach() + 1.25 * EPS * gradient.sign()).clamp(x - EPS, x + EPS).clamp(0, 1)
        optimizer.zero_grad()
        F.cross_entropy(model(moved), y).backward()
        optimizer.step()

    return step


def plain_fast(model, x, y):
    velocities = {p: torch.zeros_like(p) for p in model.parameters() if p.dim() == 4}
    adam = torch.optim.Adam([p for p in model.parameters() if p not in velocities])

    def step():
        start = (x + torch.empty_like(x).uniform_(-2 * EPS, 2 * EPS)).clamp(0, 1).requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model.eval()(start), y), start)
        model.train().zero_grad()
        F.cross_entropy(model((start.detach() + EPS * gradient.sign()).clamp(0, 1)), y).backward()
        adam.step()
        for p, velocity in velocities.items():
            direction = p.grad + 0.8 * velocity.mul_(0.8).add_(p.grad)
            p.data.mul_(len(p) ** 0.5 / p.data.norm())
            p.data.sub_(orthogonalize(direction.flatten(1), 4).view(p.shape), alpha=RATE)

    return step


PLAIN = {"wong2020": plain_wong, "cifar_fast": plain_fast}


@cache
def ready(study, precision, mode="eager"):
    """The step, and the parts of it that are not the network's passes."""
    recipe = grid.expand(compose("study", [f"study={study}"])).tasks[0].recipe
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    net = models.build(recipe.model, (3, 32, 32), 10)
    model, size = (
        models.with_normalization(net, [0.5] * 3, [0.25] * 3).to(DEVICE),
        recipe.batch_size,
    )
    stored = torch.randint(256, (size, 3, 32, 32), dtype=torch.uint8)
    images = Images(stored, torch.randint(10, (size,)), DEVICE)
    x, y = images.batch(slice(None))
    if precision == "plain":
        work = {"step": PLAIN[study](model, x, y)}
    else:
        devices.activate(Runtime(device=DEVICE.type))
        set_memory_format(model, channels_last=True)
        step = Step(model, recipe, precision, x[:2])
        set_mode(step, x, y, mode)
        loss = step.backward(x, y)
        gradients = {p: p.grad for p in model.parameters()}

        def batch():
            return images.batch(slice(None), step.state.augmentation)

        def update():
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            step.state.update(0, loss, lambda: loss)

        refresh = step.frozen.refresh if step.uses_copy else lambda: None
        work = dict(zip(PARTS, (batch, refresh, update), strict=True))
        work["step"] = lambda: step(*batch(), RATE)
    seconds(work["step"], 2)  # warms up
    return work


def turn(study, contestant):
    parts = ready(study, *contestant.split(", "))
    return {name: seconds(work, STEPS_A_TURN) for name, work in parts.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("studies", nargs="*", default=list(PLAIN))
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    print(f"{devices.describe(DEVICE)}, torch {torch.__version__}\n")
    print(f"| step | ms | against the plain loop | {' | '.join(PARTS)} |\n|---{'|--:' * 5}|")
    for study in args.studies:
        graph = [f"{FAST}, graph"] * (DEVICE.type == "cuda")
        turns = {contestant: [] for contestant in ("plain", "fp32", FAST, *graph)}
        with ExitStack() as stack:  # a process each, since robustgap changes how memory is freed
            pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in turns}
            for _ in range(args.rounds):
                for name, pool in pools.items():
                    turns[name].append(pool.submit(turn, study, name).result())
        steps = {name: [times["step"] for times in found] for name, found in turns.items()}
        for name, found in turns.items():
            shares = (
                statistics.median(t.get(part, 0) / t["step"] for t in found) for part in PARTS
            )
            print(
                f"| {study}, {name} | {1000 * statistics.median(steps[name]):,.1f} | "
                f"{ratios(steps['plain'], steps[name])} | "
                f"{' | '.join(f'{share:.1%}' for share in shares)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
