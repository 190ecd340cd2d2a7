"""Where and how work runs. None of it enters a run's id."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Runtime:
    out: Path = Path("outputs")
    data_dir: Path = Path("data")
    device: str = "auto"
    threads: int | None = None
    compile: bool | str = "auto"  # or "graph": a CUDA graph without torch.compile
    eval_batch_size: int = 256
    history_every: int = 1  # epochs between evaluations on the training and test subsets
    history_size: int = 1024
    tensorboard: bool = False
    import_paths: tuple[str, ...] = ()  # folders that hold the user's own functions
    checkpoint_every: int = 1  # epochs between writes of the state that a run resumes from
