"""Measure the CPU time that a holdout by content and the training record add, on a folder of many small files.

python benchmarks/holdout.py --files 100000
"""

import argparse
import io
import tempfile
import time
from pathlib import Path

from PIL import Image

from linf_plugins.data import DataConfig, SplitConfig, evaluation_split, open_data, training_splits


def write_files(folder: Path, count: int) -> None:
    """Write copies of a 3 KB image into ten classes. Bytes after the end of each image make the files distinct."""
    image = io.BytesIO()
    Image.effect_noise((56, 56), 64).save(image, "PNG")
    for label in range(10):
        (folder / str(label)).mkdir()
    for n in range(count):
        (folder / str(n % 10) / f"{n}.png").write_bytes(image.getvalue() + str(n).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000, help="more than 10,000, so that bytes are hashed")
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), parser.parse_args().files)
        for method in ("position", "content"):
            start = time.process_time()
            train, _ = training_splits(SplitConfig(data_dir=folder, holdout_by=method))
            print(f"list the files and hold out by {method}: {time.process_time() - start:.1f} s")
        for name, record in (("without", None), ("with", train.record)):
            start = time.process_time()
            split = evaluation_split(open_data(folder, DataConfig()), None, record, "the model")
            print(f"select {len(split):,} files {name} a training record: {time.process_time() - start:.1f} s")


if __name__ == "__main__":
    main()
