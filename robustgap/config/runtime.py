"""Where and how work runs. None of these settings changes a run's id."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from robustgap.config.schema import ANY_CASE, AbsolutePath, Flag, PositiveInt


def _known_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError("Choose from: auto, cpu, cuda, cuda:N")
    return name


def _compile_mode(value: object) -> object:
    word = str(value).lower()
    return {"true": True, "false": False}.get(word, word)


CompileMode = Annotated[Literal["auto", False, "graph", True], BeforeValidator(_compile_mode)]


@dataclass(frozen=True)
class Runtime:
    """conf/base.yaml describes the fields."""

    out: AbsolutePath = Path("outputs")
    data_dir: AbsolutePath = Path("data")
    device: Annotated[str, ANY_CASE, AfterValidator(_known_device)] = "auto"
    threads: PositiveInt | None = None
    compile: CompileMode = "auto"
    eval_batch_size: PositiveInt = 256
    history_every: PositiveInt = 1
    history_size: PositiveInt = 1024
    tensorboard: Flag = False
    import_paths: tuple[str, ...] = ()
    checkpoint_every: PositiveInt = 1


RUNTIME_KEYS = tuple(field.name for field in fields(Runtime))
