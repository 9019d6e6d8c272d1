"""Find edited copies of training examples, in any order, by similarity hashes.

A *sketch* holds the signs of fixed random projections of an example (Charikar's SimHash), so the number of bits in
which two sketches differ measures the angle between the examples. Images are reduced to grey thumbnails first, and
tables are standardised, so a sketch survives resizing, re-encoding, rounding and a refitted scaler.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import special
from torch.nn import functional as F

from .hashing import column_order, max_examples_to_decode, read_inputs
from .split import Split, spread_indices

MAX_RECORDED = 2048
MAX_SEARCHED = 512
_BITS = 256
_THUMBNAIL_SIZE = (8, 8)
_MIN_EXAMPLES = 8
_MAX_DISTANCE_RATIO = 0.5
"""An example is a near copy of its nearest neighbour if that is this much closer than the second nearest."""
_MIN_COPIED_FRACTION = 0.2
_MIN_EXCESS_OVER_CHANCE = 3
_MAX_P_VALUE = 1e-6


def _thumbnail(image: np.ndarray) -> np.ndarray:
    grey = torch.from_numpy(image.astype(np.float32)).mean(0)
    small = F.interpolate(grey[None, None], _THUMBNAIL_SIZE, mode="bilinear", antialias=True).flatten()
    return (small - small.mean()).numpy()


def create_sketches(split: Split, limit: int, columns: Sequence[str] | None) -> np.ndarray:
    """Return a row of uint64 words for each of up to `limit` examples. A table is read in the order of `columns`."""
    no_sketches = np.empty((0, _BITS // 64), "<u8")
    if len(split) < _MIN_EXAMPLES:
        return no_sketches
    inputs = read_inputs(split, spread_indices(len(split), min(limit, max_examples_to_decode(split))))
    features = [_thumbnail(values) if values.ndim == 3 else values.ravel() for values in inputs]
    if len(features) < _MIN_EXAMPLES or len({len(row) for row in features}) > 1:
        return no_sketches
    rows = np.array(features, float)
    if len(split.shape or ()) == 1:
        rows = rows[:, column_order(split, columns)]
        rows = (rows - rows.mean(0)) / np.where(rows.std(0) > 0, rows.std(0), 1)
    directions = np.random.RandomState(0).standard_normal((rows.shape[1], _BITS))  # this generator never changes
    return np.packbits(rows @ directions > 0, axis=1).view("<u8")


def _count_near_copies(distances: np.ndarray) -> int:
    """Return the number of columns that some row is a near copy of."""
    nearest, second = np.partition(distances, 1, axis=1)[:, :2].T
    return len(np.unique(distances.argmin(1)[nearest < _MAX_DISTANCE_RATIO * second]))


def _bit_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    left, right = (2 * np.unpackbits(each.view(np.uint8), axis=1).astype(np.float32) - 1 for each in (first, second))
    return (_BITS - left @ right.T) / 2


def has_near_copies(sketches: np.ndarray, recorded: np.ndarray, training_size: int) -> bool:
    """Return True if many examples are near copies of recorded ones, which are a sample of the training examples.

    Independent examples may be alike too. So the rate is compared with that among the recorded examples themselves.
    """
    if not len(sketches) or not len(recorded):
        return False
    recorded = recorded.reshape(-1, sketches.shape[1])
    copies = _count_near_copies(_bit_distances(sketches, recorded))
    if copies < _MIN_COPIED_FRACTION * min(len(sketches), len(recorded)) * min(1, len(recorded) / training_size):
        return False
    among_recorded = _bit_distances(recorded, recorded)
    np.fill_diagonal(among_recorded, _BITS)
    by_chance = _count_near_copies(among_recorded)
    if copies * len(recorded) <= _MIN_EXCESS_OVER_CHANCE * by_chance * len(sketches):
        return False
    share = len(sketches) / (len(sketches) + len(recorded))
    return bool(special.bdtrc(copies - 1, copies + by_chance, share) < _MAX_P_VALUE)
