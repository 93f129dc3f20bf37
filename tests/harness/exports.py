"""Small exports of the chains and the zoo. Exporting is slow, so the files outlive a run."""

import functools
import hashlib
import os
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

from harness import ROOT

EXPORTED_BATCH = 2


@functools.cache
def cache_folder():
    """Its name follows from all that makes the files."""
    makers = ("suite/chains.py", "suite/chains.json", "zoo/zoo.py")
    packages = ("torch", "torchvision", "transformers", "onnx", "onnx-ir", "onnxscript")
    sources = [(ROOT / "models" / name).read_text() for name in makers]
    key = hashlib.sha256(repr([*sources, EXPORTED_BATCH, *map(version, packages)]).encode())
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "opfuse-dev" / f"exports-{key.hexdigest()[:12]}"


def cached(variant, stem, export):
    path = cache_folder() / variant / f"{stem}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as draft, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The exporters warn of much.
            export(Path(draft))
            # The model appears last, after its data.
            for file in sorted(Path(draft).iterdir(), reverse=True):
                file.replace(path.parent / file.name)
    return path


def small_chain(chain_id, exporter, dtype="fp32"):
    import chains

    chain = chains.small(chains.load()[chain_id - 1])
    export = functools.partial(chains.export, chain, dtype=dtype, exporter=exporter)
    return cached(f"{exporter}-{dtype}", chain.stem, export)


def tiny_model(name, exporter, dynamic):
    def export(folder):
        import zoo

        zoo.export(name, folder, EXPORTED_BATCH, dynamic, exporter=exporter, tiny=True)

    return cached(f"{exporter}-{'dynamic' if dynamic else 'static'}", name, export)
