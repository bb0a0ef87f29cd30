"""Gives each of scikit-learn's handwritten digits an invented name: `python examples/make_digit_rows.py FOLDER`.

The digits are from the UCI repository (Alpaydin and Kaynak, 1998; CC BY 4.0).
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageOps
from sklearn.datasets import load_digits

WORDS = ["blorp", "zint", "quav", "frem", "plox", "drune", "snib", "torv", "glask", "wemp"]
MARGIN = 28  # pixels around the 8 by 8. Blown up to the whole frame, a digit is a blur that the model cannot read.


def digit_rows(folder):
    """In a fixed random order. Their images are written into `folder`."""
    digits, rows = load_digits(), []
    (folder / "digits").mkdir(parents=True, exist_ok=True)
    for number, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        name = f"digits/{number}.png"
        picture = Image.fromarray((255 - ink * 255 / 16).astype("uint8"))
        ImageOps.expand(picture, MARGIN, fill="white").save(folder / name)
        rows.append({"image": name, "prompt": "Which digit is this?", "completion": WORDS[digit]})
    return random.Random(0).sample(rows, len(rows))


if __name__ == "__main__":
    target = Path(sys.argv[1])
    lines = [json.dumps(row) + "\n" for row in digit_rows(target)]
    (target / "digits.jsonl").write_text("".join(lines), encoding="utf-8")
