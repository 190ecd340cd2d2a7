"""Why do adversarially trained networks generalize badly, and what predicts it?"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robustgap.measures.evaluation import evaluate

__version__ = "0.1.0"
__all__ = ["evaluate"]


def __getattr__(name: str) -> Any:
    # The import is lazy, so that status, analyze and --help start without torch.
    if name == "evaluate":
        from robustgap.measures.evaluation import evaluate

        return evaluate
    raise AttributeError(f"module 'robustgap' has no attribute '{name}'")
