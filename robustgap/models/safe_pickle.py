"""The tensors of a torch file. Nothing else that its pickle names is imported or run."""

import pickle
import tarfile
from collections import OrderedDict
from pathlib import Path
from types import ModuleType
from typing import Any

import torch


class Placeholder:
    """Takes the place of any class or function that a file names, and of what that returns."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> "Placeholder":
        return self

    def _ignore(*_: object) -> None:
        pass

    # Everything that an unpickler may do to an object.
    __setstate__ = __setitem__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # New functions each time, since a pickle can set attributes on what it is given.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *parts: torch._utils._rebuild_tensor(*parts[:4])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
        return Placeholder


class _Pickle(ModuleType):
    """What `torch.load` needs of its `pickle_module`."""

    Unpickler = _Unpickler

    @staticmethod
    def load(file: Any, **options: Any) -> Any:
        return _Unpickler(file, **options).load()


def load(path: Path) -> object:
    """The file's containers, numbers, strings and tensors, with `Inert` for all else."""
    with path.open("rb") as file:
        # torch.load would run the first of these formats, and unpack the second.
        if file.read(4) == b"PK\x03\x04":
            file.seek(0)
            if "constants.pkl" in torch._C.PyTorchFileReader(file).get_all_records():
                raise ValueError("it is a TorchScript program")
        elif tarfile.is_tarfile(path):
            raise ValueError("it is an archive")
        file.seek(0)
        return torch.load(file, "cpu", _Pickle("inert"), weights_only=False, encoding="latin1")
