"""Reliable Source Approximation: adapt a tumour segmenter to another MRI sequence without source data or labels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rsa.adaptation import adapt
    from rsa.benchmarking import benchmark
    from rsa.bundle import Bundle
    from rsa.checking import check
    from rsa.conversion import convert
    from rsa.fetching import fetch
    from rsa.data.cohort import open_cohort
    from rsa.data.phantom import make_phantom
    from rsa.data.pictures import show
    from rsa.data.scans import Scan
    from rsa.messages import RSAError
    from rsa.prediction import segment
    from rsa.scoring import evaluate
    from rsa.training import train
    from rsa.reproduction import reproduce

__version__ = "0.1.0"
__all__ = [
    "Bundle",
    "RSAError",
    "Scan",
    "adapt",
    "benchmark",
    "check",
    "convert",
    "evaluate",
    "fetch",
    "make_phantom",
    "open_cohort",
    "reproduce",
    "segment",
    "show",
    "train",
]

# Each name is imported on first use, so that `import rsa` and `rsa --help` do not wait for PyTorch.
_HOMES = {
    "Bundle": "bundle",
    "RSAError": "messages",
    "Scan": "data.scans",
    "adapt": "adaptation",
    "benchmark": "benchmarking",
    "check": "checking",
    "convert": "conversion",
    "evaluate": "scoring",
    "fetch": "fetching",
    "make_phantom": "data.phantom",
    "open_cohort": "data.cohort",
    "reproduce": "reproduction",
    "segment": "prediction",
    "show": "data.pictures",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rsa' has no attribute {name!r}")
    return getattr(import_module(f"rsa.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
