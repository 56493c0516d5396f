"""A mask from an exported segmentation model, by the steps in its metadata and without Convolva.

    python examples/segment_with_onnx.py model.onnx image.png mask.png

It takes 8-bit images that are upright and opaque. It holds whole maps in memory, where Convolva works in strips.
"""

import json
import math
import sys

import numpy as np
import onnxruntime
from PIL import Image
from scipy import ndimage
from scipy.special import expit, logit


def mask_of(session, path):
    """The index of each pixel's class, or the number of its object, the best first."""
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    thresholds = np.array([about["thresholds"].get(name, about["threshold"]) for name in about["names"]])
    image, semantic = Image.open(path), about["task"] == "semantic"
    size = image.size
    maps = maps_of(session, "logits" if semantic else "maps", image, about["resize"])
    if semantic:
        logits = np.stack([resized(one, size) for one in maps])
        best = logits.argmax(0) + 1
        return best * (expit(logits.max(0)) >= thresholds[best])
    (slope, offset), mask, count = about["calibration"], np.zeros(size[::-1], np.uint16), 0
    for score, label, pixels in sorted(objects(maps, about["settings"]["radius"]), key=lambda one: -one[0]):
        if expit(slope * logit(score) + offset) >= thresholds[label] and (inside := resized(pixels, size) > 0.5).any():
            mask[inside] = count = count + 1
    return mask


def maps_of(session, output, image, resize):
    """The network's output for the resized image, blended from tiles or cut out of a letterbox."""
    width, height, tiling, tiled = resize["width"], resize["height"], resize["tiling"], resize["fit"] == "tiles"
    scale = tiling["scale"] if tiled else min(width / image.width, height / image.height)
    w, h = (int(side * scale + 0.5) for side in image.size)
    _, box = image.draft(None, (2 * w, 2 * h)) or (None, None)
    image = image.resize((w, h), Image.Resampling.BILINEAR, box).convert("RGB" if resize["channels"] == 3 else "L")

    def starts(length, side):
        last = max(0, 32 * math.ceil((length - side) / 32))
        return [*range(0, last, (side - tiling["overlap"]) // 32 * 32), last] if tiled else [-((side - length) // 2)]

    def ramp(side):
        return np.minimum(np.arange(side) + 0.5, side - np.arange(side) - 0.5).clip(0, tiling["overlap"]) ** 2

    total, weights, weight = None, np.zeros((h + 2 * height, w + 2 * width)), np.outer(ramp(height), ramp(width))
    for top in starts(h, height):
        for left in starts(w, width):
            tile = Image.new(image.mode, (width, height), (resize["padding"],) * len(image.mode))
            tile.paste(image, (-left, -top))
            ((maps,),) = session.run([output], {"images": np.atleast_3d(np.asarray(tile))[None]})
            total = np.zeros((len(maps), *weights.shape)) if total is None else total
            place = np.s_[..., height + top : 2 * height + top, width + left : 2 * width + left]
            total[place] += maps * weight
            weights[place] += weight
    inner = np.s_[..., height : height + h, width : width + w]
    return total[inner] / weights[inner]


def resized(plane, size):
    zoom = np.divide(size[::-1], plane.shape)
    return ndimage.zoom(plane.astype(float), zoom, order=1, mode="nearest", grid_mode=True)


def objects(maps, unit):
    """The raw score, the class and the pixels of each."""
    taken = maps[0] > 0
    places, radii = np.argwhere(taken), unit * np.exp(maps[3][taken])  # y and x
    aims = places + (maps[[2, 1]][:, taken] * radii).T
    rounded, numbers = np.rint(aims).clip(0, np.subtract(taken.shape, 1)).astype(int), np.full(taken.shape, -1)
    numbers[taken] = ends = np.arange(len(places))
    leads = np.where(taken[*rounded.T], numbers[*rounded.T], ends)
    for _ in range(8):
        ends = leads[ends]
    sinks, sink, votes = np.unique(rounded[ends], axis=0, return_inverse=True, return_counts=True)
    sizes, claims = np.bincount(sink, radii) / votes, np.full(len(sinks), -1)
    for one in np.argsort(-votes, kind="stable"):
        if claims[one] < 0 and votes[one] >= 3:
            claims[
                (claims < 0) & (np.hypot(*(sinks - sinks[one]).T) <= (0.6 * sizes.clip(0, sizes[one])).clip(1.5))
            ] = one
    found = [
        one for one in np.unique(claims[claims >= 0]) if votes[claims == one].sum() >= 0.15 * np.pi * sizes[one] ** 2
    ]
    for one in np.flatnonzero(~np.isin(claims, found)) if found else ():
        distances = np.hypot(*(sinks[found] - sinks[one]).T)
        nearest = found[distances.argmin()]
        claims[one] = nearest if distances.min() <= 1.5 * sizes[nearest] else -1
    for one in found:
        own, pixels = claims[sink] == one, np.zeros(taken.shape, bool)
        pixels[*places[own].T] = True
        radius = math.sqrt(own.sum() / math.pi)
        scatter = np.hypot(*(aims[own] - aims[own].mean(0)).T).mean() / radius
        score = expit(maps[0][pixels]).mean() * math.exp(-scatter - abs(math.log(radii[own].mean() / radius)))
        yield score, np.bincount(maps[4:, pixels].argmax(0)).argmax(), pixels


if __name__ == "__main__":
    model, source, target = sys.argv[1:]
    Image.fromarray(mask_of(onnxruntime.InferenceSession(model), source).astype(np.uint16)).save(target)
