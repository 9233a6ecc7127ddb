"""Find the smallest change that fools an image classifier, and still fools it once saved."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import Evaluation, Result, attack, evaluate, load_model
    from .models.classifier import Classifier

__version__ = "0.1.0"
__all__ = ["Classifier", "Evaluation", "Result", "attack", "evaluate", "load_model"]


def __getattr__(name: str) -> Any:
    # The API needs torch, which takes seconds to import; `deepfool --help` must not wait for it.
    if name in __all__:
        return getattr(import_module(".api", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
