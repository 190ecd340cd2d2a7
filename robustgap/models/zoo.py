"""RobustBench's models, by name. They take images in [0, 1]."""

from pathlib import Path

from torch import nn

from robustgap.errors import Refusal, one_line, suggest

DATASETS = {((3, 32, 32), 10): "cifar10", ((3, 32, 32), 100): "cifar100"}


def load(name: str, shape: tuple[int, ...], classes: int, norm: str, folder: Path) -> nn.Module:
    """RobustBench downloads the weights into `folder`, unless they are there."""
    if (shape, classes) not in DATASETS:
        raise Refusal("RobustBench models need dataset=cifar10 or cifar100, or an .npz of either.")
    try:
        from robustbench import load_model
        from robustbench.model_zoo import model_dicts
        from robustbench.model_zoo.enums import BenchmarkDataset, ThreatModel
    except ImportError as error:
        raise Refusal(
            f"robustbench=NAME needs the package ({error}): pip install 'robustgap[robustbench]'."
        ) from None
    dataset, threat = DATASETS[shape, classes], "Linf" if norm == "linf" else "L2"
    known = model_dicts[BenchmarkDataset(dataset)].get(ThreatModel(threat), {})
    if name not in known:
        raise Refusal(
            f"RobustBench has no {threat} model '{name}' for {dataset}. {suggest(name, known)}"
        )
    try:
        return load_model(name, model_dir=folder, dataset=dataset, threat_model=threat)
    except Exception as error:  # from its downloader, or from reading what that left
        raise Refusal(
            f"RobustBench could not load {name} ({one_line(error)}). Download its weights to "
            f"{folder / dataset / threat / name}.pt and run this again."
        ) from None
