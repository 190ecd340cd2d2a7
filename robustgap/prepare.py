"""Download or unpack data and verify it, once, before any job needs it.

robustgap prepare dataset=cifar10
robustgap prepare dataset=cifar10 extra_data=carmon extra_data.path=ti_500K_pseudo_labeled.pickle
robustgap prepare dataset=reduced_imagenet dataset.path=/data/imagenet
robustgap prepare study=kim2023                         all that a study needs
"""

from robustgap import cli
from robustgap.config import grid, reading
from robustgap.config.composing import Composed


def prepare(composed: Composed) -> None:
    from robustgap.data import preparing

    settings = composed.settings
    sources = [(reading.dataset(settings), reading.extra_data(settings))]
    if composed.choices["study"]:
        recipes = (task.recipe for task in grid.expand(composed).tasks)
        sources = list(dict.fromkeys((recipe.dataset, recipe.extra_data) for recipe in recipes))
    covered = {dataset for dataset, extra in sources if extra}  # prepared along with their extra
    for dataset, extra in sources:
        if extra or dataset not in covered:
            lines = preparing.prepare(dataset, extra, reading.runtime(settings).data_dir)
            print("\n".join(lines), flush=True)


def main() -> None:
    cli.run("prepare", prepare, __doc__)


if __name__ == "__main__":
    main()
