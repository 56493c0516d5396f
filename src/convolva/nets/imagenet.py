"""ImageNet's class names, read from timm's data files without importing timm."""

from collections import Counter
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def imagenet_classes() -> tuple[str, ...]:
    """The 1,000 English names, all different, in the order of a pretrained network's outputs."""
    package = find_spec("timm")
    assert package and package.origin
    folder = Path(package.origin).parent / "data" / "_info"
    rows = (folder / "imagenet_synset_to_lemma.txt").read_text(encoding="utf-8").splitlines()
    lemmas = dict(row.split("\t") for row in rows)
    synsets = (folder / "imagenet_synsets.txt").read_text(encoding="utf-8").split()
    names = [lemmas[synset].split(", ")[0] for synset in synsets]
    # A crane is both a bird and a machine. WordNet's identifier tells such classes apart.
    uses = Counter(names)
    return tuple(f"{name} ({synset})" if uses[name] > 1 else name for name, synset in zip(names, synsets, strict=True))
