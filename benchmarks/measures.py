"""Time all 27 measures together, and each on its own in float32: python -m benchmarks.measures

The sample sizes keep the default's ratio of five to one. On a CPU the ResNet-18 is a quarter as
wide, so that the examples, and not the weights, still dominate the cost.
"""

import argparse
import statistics

import torch

from benchmarks.training import DEVICE, FAST, ratios, seconds
from robustgap import devices, models
from robustgap.config.measure_config import Sampling
from robustgap.config.parsing import built_in_measures
from robustgap.config.recipe import Attack
from robustgap.data.images import Images
from robustgap.measures.probe import Probe
from robustgap.measures.runner import compute


def main():
    gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=64 if gpu else 16)
    parser.add_argument("--few", type=int, default=1000 if gpu else 8)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = models.with_normalization(models.resnet(18, args.width), [0.5] * 3, [0.25] * 3)
    model, x = model.to(DEVICE), torch.rand(5 * args.few, 3, 32, 32, device=DEVICE)
    with torch.no_grad():
        for _ in range(20):  # settles the batch-norm statistics
            model(x[:64])
        # Its own predictions as labels give the sigma search a real threshold to cross.
        images = Images(x, torch.cat([model.eval()(part).argmax(1) for part in x.split(256)]))
    measures = built_in_measures("kim2023")

    def take(chosen, precision):
        sampling, init = Sampling(len(x), args.few), model.state_dict()
        probe = Probe(
            model, images, images, Attack.of(8 / 255), sampling, init=init, precision=precision
        )
        for _, result in compute(probe, chosen):
            if isinstance(result, Exception):
                raise result

    take({"average_ce_pgd": measures["average_ce_pgd"]}, FAST)  # warms up
    together, alone = [], []
    for _ in range(args.rounds):
        together.append(seconds(lambda: take(measures, FAST), 1))
        alone.append(seconds(lambda: [take({n: one}, "fp32") for n, one in measures.items()], 1))
    print(
        f"{devices.describe(DEVICE)}; ResNet-18 of width {args.width}; {len(x)} examples, "
        f"{args.few} for the costly measures\n"
        f"Together, attacking in {FAST}: {statistics.median(together):.1f} s\n"
        f"Each on its own in fp32: {statistics.median(alone):.1f} s\n"
        f"Ratio: {ratios(alone, together)}"
    )


if __name__ == "__main__":
    main()
