"""Writes the images that the sweep beside this file was run on, under ROOT."""

import numpy as np
from PIL import Image

random = np.random.RandomState(0)
for name, count in (("common", 20), ("rare", 4)):
    (folder := globals()["ROOT"] / "images" / name).mkdir(parents=True)
    for number in range(count):
        image = Image.fromarray(random.randint(0, 3000, (8, 8)).astype(np.uint16))
        for copy in "ab":
            image.save(folder / f"{number}{copy}.png")
