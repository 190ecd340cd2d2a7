"""Time robustgap's training step and the usual recipe in turn: python -m benchmarks.training

The baseline is torchattacks' PGD in a plain float32 loop. Each contestant lives in a process of
its own, for its peak memory, and they take turns, so that a busy moment hits all alike.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from robustgap import devices, models
from robustgap.config.compose import compose
from robustgap.config.conf_files import read_conf
from robustgap.config.parsing import parse_component
from robustgap.config.recipe_parsing import parse_recipe
from robustgap.config.runtime import Runtime
from robustgap.models.memory_format import set_memory_format
from robustgap.planning import flops
from robustgap.training.compile import set_mode
from robustgap.training.step import Step

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FAST = "bf16" if devices.has_bfloat16(DEVICE) else "fp32"
STEPS_A_TURN = 20 if DEVICE.type == "cuda" else 1
THREADS = torch.get_num_threads()


@dataclass(frozen=True)
class Contestant:
    model: str
    batch_size: int
    method: str = "at"
    precision: str = "baseline"
    awp: bool = False
    mode: str = "eager"

    @property
    def tiny(self):
        """These run as in study=cifar_small: at its depth, and on one core."""
        return self.model.startswith("tiny_")

    def __str__(self):
        extras = ", AWP" * self.awp + f", {self.mode}" * (self.mode != "eager")
        return f"{self.model}, {self.method}, batch {self.batch_size}, {self.precision}{extras}"


def network(name):
    settings = read_conf("model", name)
    if name.startswith("tiny_"):
        settings = settings | read_conf("study", "cifar_small")["model"]
    net = models.build(parse_component("model", settings), (3, 32, 32), 10)
    return models.with_normalization(net, [0.5] * 3, [0.25] * 3)


def baseline(who, model):
    import torchattacks

    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
    kind = torchattacks.TPGD if who.method == "trades" else torchattacks.PGD
    attack = kind(model, eps=8 / 255, alpha=2 / 255, steps=10)

    def step(x, y):
        attacked = model(attack(x, y))
        loss = F.cross_entropy(attacked, y)
        if who.method != "at":
            clean = model(x)
            kl = F.kl_div(attacked.log_softmax(1), clean.softmax(1), reduction="none").sum(1)
            if who.method == "trades":
                loss = F.cross_entropy(clean, y) + 6 * kl.mean()
            else:
                rival = attacked.softmax(1).scatter(1, y[:, None], 0.0).amax(1)
                doubt = 1 - clean.softmax(1).gather(1, y[:, None])[:, 0]
                loss = loss + (6 * kl * doubt - (1.0001 - rival).log()).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def recipe(who):
    overrides = [f"method={who.method}", f"optimizer={'awp' if who.awp else 'sgd'}"]
    return parse_recipe(compose("train", overrides).settings)


def ours(who, model, x, y):
    devices.activate(Runtime(device=DEVICE.type))
    set_memory_format(model, channels_last=True)
    step = Step(model, recipe(who), who.precision, x[:2])
    set_mode(step, x, y, who.mode)
    return lambda x, y: step(x, y, 0.01)


@cache
def ready(who):
    torch.set_num_threads(1 if who.tiny else THREADS)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    model = network(who.model).to(DEVICE)
    x = torch.rand(who.batch_size, 3, 32, 32, device=DEVICE)
    y = torch.randint(10, (who.batch_size,), device=DEVICE)
    step = baseline(who, model) if who.precision == "baseline" else ours(who, model, x, y)
    step(x, y)  # warms up
    if DEVICE.type == "cuda":  # without the workspaces that cuDNN tried
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return lambda: step(x, y)


def seconds(work, repeats):
    torch.get_device_module(DEVICE).synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.get_device_module(DEVICE).synchronize()
    return (time.perf_counter() - began) / repeats


def turn(who):
    """The seconds of a step, and the peak memory in bytes so far."""
    elapsed = seconds(ready(who), 20 if who.tiny else STEPS_A_TURN)
    if DEVICE.type == "cuda":
        return elapsed, torch.cuda.max_memory_reserved()  # a graph's pool shows only here
    return elapsed, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def conv_peak(precision):
    """The best rate, in operations a second, that a plain 3x3 conv reaches here."""
    rates, batch = [], 512 if DEVICE.type == "cuda" else 32
    options = {"device": DEVICE, "dtype": torch.bfloat16 if precision == "bf16" else torch.float32}
    for channels, side in (128, 32), (256, 16), (512, 8):
        x, weight = (
            torch.randn(shape, **options).contiguous(memory_format=torch.channels_last)
            for shape in ((batch, channels, side, side), (channels, channels, 3, 3))
        )
        best = min(
            seconds(lambda x=x, w=weight: F.conv2d(x, w, padding=1), STEPS_A_TURN) for _ in range(3)
        )
        rates.append(2 * 9 * channels * x.numel() / best)
    return max(rates)


def ratios(first, second):
    """Round by round, since a machine's speed drifts: the median, and the range."""
    found = [one / other for one, other in zip(first, second, strict=True)]
    return f"{statistics.median(found):.2f}x ({min(found):.2f} to {max(found):.2f})"


def race(field, rounds):
    torch.set_num_threads(1 if field[0].tiny else THREADS)  # for the conv's peak
    peaks = dict.fromkeys(("fp32", FAST), 0)
    context, turns = multiprocessing.get_context("spawn"), {who: [] for who in field}
    with ExitStack() as stack:
        pools = {who: stack.enter_context(ProcessPoolExecutor(1, context)) for who in field}
        for _ in range(rounds):
            for who in field:
                turns[who].append(pools[who].submit(turn, who).result())
                # After every turn, since one short look can fall on a busy moment.
                peaks = {kind: max(peak, conv_peak(kind)) for kind, peak in peaks.items()}
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network(field[0].model).eval()(torch.empty(1, 3, 32, 32))
    times = {who: [time for time, _ in found] for who, found in turns.items()}
    for who in field:
        rate = who.batch_size / statistics.median(times[who])
        peak = peaks["bf16" if who.precision == "bf16" else "fp32"]
        share = f"{rate * flops.passes(recipe(who)) * counter.get_total_flops() / peak:.0%}"
        share += f" of {peak / 1e9:,.0f}"
        ratio = ratios(times[Contestant(who.model, who.batch_size, who.method)], times[who])
        if who.awp:
            plain = Contestant(who.model, who.batch_size, who.method, who.precision)
            ratio = f"{ratios(times[who], times[plain])} the time without AWP"
        memory = turns[who][-1][1] / 1e9
        print(f"| {who} | {rate:.2f} | {ratio} | {memory:.2f} | {share} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("races", nargs="*", metavar="MODEL:BATCH[:METHOD,...]")
    args, gpu = parser.parse_args(), DEVICE.type == "cuda"
    others = ["resnet18:128", "wrn34_10:128"] if gpu else ["wrn28_10:8"]
    others += ["tiny_cnn:64", "tiny_resnet:64", "tiny_preact:64"]
    torch.backends.cudnn.benchmark = True
    print(f"{devices.describe(DEVICE)}, torch {torch.__version__}")
    if FAST == "fp32":
        print("This machine has no hardware bfloat16, so all rows are float32.")
    print("\n| step | images/s | against the baseline | peak memory, GB | of peak GFLOP/s |")
    print("|---|--:|--:|--:|--:|", flush=True)
    for text in args.races or ["resnet18:32:at,trades,mart", *others]:
        model, batch, *listed = text.split(":")
        for method in listed[0].split(",") if listed else ["at"]:
            same = model, int(batch), method
            field = [Contestant(*same), Contestant(*same, "fp32"), Contestant(*same, FAST)]
            field += [Contestant(*same, FAST, awp=True)] * bool(listed)
            field += [Contestant(*same, FAST, mode="graph")] * gpu
            field += [Contestant(*same, FAST, mode="compiled")] * args.compile
            race(list(dict.fromkeys(field)), args.rounds)


if __name__ == "__main__":
    main()
