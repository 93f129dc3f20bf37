"""One generator for each operator, by family. registry.py shows how to add one."""

import importlib
import pkgutil

from generators.registry import GENERATORS, WITHOUT_KERNEL

__all__ = ["GENERATORS", "WITHOUT_GENERATOR"]

for family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{family.name}")

WITHOUT_GENERATOR = {
    "ONNX Runtime draws other random numbers": [
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    ],
    "opfuse refuses strings and images": [
        "ImageDecoder",
        "RegexFullMatch",
        "StringConcat",
        "StringNormalizer",
        "StringSplit",
        "TfIdfVectorizer",
    ],
    "the installed ONNX Runtime lacks an attribute that opfuse needs": ["com.microsoft.QMoE"],
    "opfuse has no lowering": ["MaxRoiPool"],
    "the installed ONNX Runtime has no kernel": sorted(WITHOUT_KERNEL),
}
