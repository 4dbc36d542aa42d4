"""Redraw the tutorial's figures by running its own code: ``python docs/make_figures.py``."""

import io
import re
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).parent
# A block of code, then the picture that it draws.
EXAMPLE = re.compile(r"```python\n(.*?)```\s*(?:!\[[^]]*\]\((.*?)\))?", re.DOTALL)


def save(path: Path) -> None:
    """Save the current figure with a palette, which makes the file a third of the size."""
    buffer = io.BytesIO()
    plt.savefig(buffer, format="png", dpi=100)
    picture = Image.open(buffer).convert("RGB")
    picture.quantize(256, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def main() -> None:
    plt.switch_backend("agg")
    plt.rcParams["figure.figsize"] = 6, 3.8
    namespace: dict[str, object] = {}
    for code, picture in EXAMPLE.findall((DOCS / "tutorial.md").read_text(encoding="utf-8")):
        exec(code, namespace)
        if picture:
            save(DOCS / picture)
            print(picture)
        plt.close("all")


if __name__ == "__main__":
    main()
