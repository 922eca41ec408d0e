"""Tables 1, 2 and 6 of "Gentle Local Robustness implies Generalization": 20 pretrained models on ImageNet.

Cells and errors are saved in chunks. Run the same command again to resume.
"""

import argparse
import hashlib
import json
from functools import cache
from pathlib import Path

import numpy as np
import torch
from paper1_published import CELLS, PUBLISHED
from paper1_quantities import EQUATION_BY_ESTIMATE, ESTIMATES, UNCERTAINTIES, average_quantities, print_table
from torch.utils.data import DataLoader, Subset
from torchvision import models, transforms
from torchvision.datasets import ImageFolder
from tqdm import tqdm

import lightning_bounds as lb


def write_atomically(path, text):
    """Write `text` so that an interrupted run leaves no partial file at `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(text)
    temporary_path.replace(path)


class CachedImages:
    """The training and validation images, with an on-disk cache of the values computed from them."""

    def __init__(self, arguments):
        self.arguments = arguments
        self.splits = {split: ImageFolder(arguments.folder / split) for split in ("train", "val")}
        if self.splits["train"].classes != self.splits["val"].classes:
            raise SystemExit("train/ and val/ must have the same subfolders, one for each class.")
        # The cache directory is a hash of the file listing, so a resumed run never mixes two datasets.
        files = (Path(path) for data in self.splits.values() for path, _ in data.samples)
        listing = "\n".join(f"{file.relative_to(arguments.folder)} {file.stat().st_size}" for file in files)
        self.cache_directory = arguments.out / hashlib.sha256(listing.encode()).hexdigest()[:16]

    def get_dataset(self, split, transform):
        """Set `transform` on the dataset of `split`, and return that dataset."""
        self.splits[split].transform = transform
        return self.splits[split]

    def compute(self, job, transform, function):
        """Return `function(images, labels)` for all images of each split, cached in chunks under the name `job`."""
        results = []
        for split in self.splits:
            data, chunk_size, values = self.get_dataset(split, transform), self.arguments.chunk, []
            for start in tqdm(range(0, len(data), chunk_size), f"{job} {split}", leave=False, disable=None):
                rows = range(start, min(start + chunk_size, len(data)))
                path = self.cache_directory / job / f"{split}-{rows.start}-{rows.stop}.json"
                if not path.exists():
                    write_atomically(
                        path, json.dumps({"values": self.map_batches(function, Subset(data, rows))})
                    )
                values.append(np.array(json.loads(path.read_text())["values"]))
            results.append(np.concatenate(values))
        return results

    @torch.no_grad()
    def map_batches(self, function, data):
        """Return the outputs of `function` on all batches of `data`, as one list."""
        loader = DataLoader(data, self.arguments.batch_size, num_workers=self.arguments.workers)
        outputs = [function(images.to(self.arguments.device), labels) for images, labels in loader]
        return torch.cat(outputs).tolist()


def assign_cells(images, arguments):
    """Return one (training cells, validation cells) pair per run. All runs share one pass over the images."""
    side, runs = arguments.side, range(arguments.runs)
    resize_transform = transforms.Compose(
        [transforms.Resize(side), transforms.CenterCrop(side), transforms.ToTensor()]
    )

    @cache
    def build_partition(seed):
        return lb.Voronoi.sample(images.get_dataset("val", resize_transform), arguments.cells, seed=seed)

    def compute_cells(batch, labels):
        return torch.stack([build_partition(seed)(batch).cpu() for seed in runs], dim=1)

    train, val = images.compute(
        f"cells-{arguments.cells}-side-{side}-runs-{len(runs)}", resize_transform, compute_cells
    )
    return [(train[:, seed], val[:, seed]) for seed in runs]


def compute_model_errors(name, images, arguments):
    """Return the 0-1 losses of model `name` on the training and validation images, with its weights' preprocessing."""
    builder, version = name.split(".")
    weights = models.get_model_weights(builder)[f"IMAGENET1K_{version}"]

    @cache
    def load_model():
        torch.manual_seed(0)
        options = (
            {"num_classes": len(images.splits["val"].classes)}
            if arguments.untrained
            else {"weights": weights}
        )
        return models.get_model(builder, **options).eval().to(arguments.device)

    def compute_errors(batch, labels):
        return (load_model()(batch).argmax(1).cpu() != labels).int()

    return images.compute(name + "-untrained" * arguments.untrained, weights.transforms(), compute_errors)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="contains train/ and val/, each with a subdirectory per class"
    )
    parser.add_argument("--out", type=Path, default=Path("paper1_imagenet"), help="where chunks are saved")
    parser.add_argument("--models", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--untrained", action="store_true", help="random weights: a dry run on any classes")
    parser.add_argument("--cells", type=int, default=CELLS, help="K")
    parser.add_argument("--runs", type=int, default=5, help="draws of the centroids")
    parser.add_argument(
        "--side", type=int, default=32, help="images are resized to this size to assign cells"
    )
    parser.add_argument("--chunk", type=int, default=10_000, help="images in each saved file")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--workers", type=int, default=8, help="processes that decode images")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    return parser.parse_args(argv)


def main(argv=None):
    arguments = parse_arguments(argv)
    images = CachedImages(arguments)
    if len(images.splits["val"].classes) != 1000 and not arguments.untrained:
        raise SystemExit(
            "The pretrained models need ImageNet's 1,000 classes. For a dry run add --untrained."
        )
    cell_draws, rows = assign_cells(images, arguments), []
    for name in arguments.models:
        errors = compute_model_errors(name, images, arguments)
        row = average_quantities(errors, cell_draws, arguments.cells, num_models=len(arguments.models))
        rows.append({"model": name, "Acc@1": 100 * (1 - row["valid"]), **row})

    print("{:,} training and {:,} validation images".format(*map(len, images.splits.values())))
    bounds = list(EQUATION_BY_ESTIMATE.values())
    print_table("Table 1", rows, ["model", "Acc@1", *bounds, "sd(8)", "bound/local_avg", "risk_bound"])
    print_table("Table 2", rows, ["model", "Acc@1", *ESTIMATES])
    print_table("Table 6", rows, ["model", "K", *UNCERTAINTIES])
    if len({row["valid"] for row in rows}) > 1:
        accuracy = [row["Acc@1"] for row in rows]
        correlations = {
            key: np.corrcoef(accuracy, [row[key] for row in rows])[0, 1] for key in bounds + ESTIMATES
        }
        print_table("Correlation to Acc@1", [correlations], correlations)
    return rows


if __name__ == "__main__":
    main()
