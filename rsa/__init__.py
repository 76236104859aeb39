"""Reliable Source Approximation: adapt a tumour segmenter to another MRI sequence without source data or labels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rsa.verbs.adapt import adapt
    from rsa.verbs.benchmark import benchmark
    from rsa.core.bundle import Bundle
    from rsa.verbs.check import check
    from rsa.verbs.convert import convert
    from rsa.verbs.fetch import fetch
    from rsa.data.cohort import open_cohort
    from rsa.data.phantom import make_phantom
    from rsa.data.pictures import show
    from rsa.data.scans import Scan
    from rsa.core.messages import RSAError
    from rsa.verbs.segment import segment
    from rsa.verbs.evaluate import evaluate
    from rsa.verbs.settings import settings
    from rsa.verbs.train import train
    from rsa.verbs.reproduce import reproduce
    from rsa.plugins import load_plugin
    from rsa.verbs.look import predict
    from rsa.verbs.look import pseudo_label
    from rsa.verbs.look import translate
    from rsa.verbs.unwrap import unwrap
    from rsa.verbs.wrap import wrap

__version__ = "0.2.0"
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
    "load_plugin",
    "make_phantom",
    "open_cohort",
    "predict",
    "pseudo_label",
    "reproduce",
    "segment",
    "settings",
    "show",
    "train",
    "translate",
    "unwrap",
    "wrap",
]

# Each name is imported on first use, so that `import rsa` and `rsa --help` do not wait for PyTorch.
_HOMES = {
    "Bundle": "core.bundle",
    "RSAError": "core.messages",
    "Scan": "data.scans",
    "adapt": "verbs.adapt",
    "benchmark": "verbs.benchmark",
    "check": "verbs.check",
    "convert": "verbs.convert",
    "evaluate": "verbs.evaluate",
    "fetch": "verbs.fetch",
    "load_plugin": "plugins",
    "make_phantom": "data.phantom",
    "open_cohort": "data.cohort",
    "predict": "verbs.look",
    "pseudo_label": "verbs.look",
    "reproduce": "verbs.reproduce",
    "segment": "verbs.segment",
    "settings": "verbs.settings",
    "show": "data.pictures",
    "train": "verbs.train",
    "translate": "verbs.look",
    "unwrap": "verbs.unwrap",
    "wrap": "verbs.wrap",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rsa' has no attribute {name!r}")
    return getattr(import_module(f"rsa.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
