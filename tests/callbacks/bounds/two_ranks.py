"""Script that evaluates each scenario on two CPU processes and writes each rank's results to a JSON file."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

import lightning_bounds as lb
from tests import reference
from tests.bounds.tasks import TASKS, StepModule
from tests.bounds.test_perturbations import attack_fgsm
from tests.callbacks.bounds.helpers import (
    TRAIN,
    VAL,
    Net,
    StreamDataset,
    fit,
    make_blobs,
    make_loader,
    make_trainer,
)


class RankShardedStream(IterableDataset):
    def __init__(self, split):
        self.split = split

    def __iter__(self):
        rows = list(VAL)
        return iter(
            [rows[: self.split], rows[self.split :]][dist.get_rank()] if dist.is_initialized() else rows
        )


def make_distributed_sampler():
    return DistributedSampler(VAL, shuffle=False, drop_last=True) if dist.is_initialized() else None


def make_rank_dataset(split):
    parts = [TensorDataset(*VAL[rows]) for rows in (slice(split), slice(split, 100))]
    return parts[dist.get_rank()] if dist.is_initialized() else TensorDataset(*VAL[:100])


def make_dataset_with_duplicates():
    return TensorDataset(
        *(torch.cat([a[:5], b, b[:3]]) for a, b in zip(TRAIN.tensors, VAL.tensors, strict=True))
    )


def make_dataset_with_slice():
    x, y = make_blobs(1001, 5).tensors
    return TensorDataset(x, Net()(x).argmax(1).where(x[:, 5] < 0.8, y))


PERTURBATIONS = {"noise": lambda x: x + torch.randn_like(x), "fgsm": attack_fgsm}
NO_DISTRIBUTED_SAMPLER = {"use_distributed_sampler": False}
# name: (callback arguments, validation loader factory, Trainer arguments)
SCENARIOS = {
    "padding": ({}, lambda: make_loader(VAL, 10), {}),
    "a padded last batch": ({"loss": "brier"}, lambda: make_loader(VAL, 50), {}),
    "an empty rank": ({"loss": "brier", "train_samples": 1}, lambda: make_loader(Subset(VAL, [3])), {}),
    "shuffled": (
        {"train_samples": 75},
        lambda: make_loader(VAL, sampler=SubsetRandomSampler(range(5, 96))),
        {},
    ),
    "listed rows": ({}, lambda: make_loader(VAL, sampler=list(range(90, 7, -1))), {}),
    "no sharding": ({}, lambda: make_loader(VAL), {"use_distributed_sampler": False}),
    "own sampler": ({}, lambda: make_loader(VAL, sampler=make_distributed_sampler()), {}),
    "layer cells": ({"cells": lb.FeatureCells("net.1", 4)}, lambda: make_loader(VAL), {}),
    "metrics": (
        {"metrics": ["balanced_accuracy", "q50"], "loss": "cross_entropy"},
        lambda: make_loader(VAL, 50),
        {},
    ),
    "metrics of groups": (
        {
            "metrics": ["balanced_accuracy", "worst_cell"],
            "groups": torch.arange(101) // 2,
            "cells": lb.Labels(3),
        },
        lambda: make_loader(VAL),
        {},
    ),
    "metrics of classes": (
        {"metrics": ["macro_f1", "ece", "cvar50"], "cells": 3},
        lambda: make_loader(VAL, 10),
        {},
    ),
    "perturbations": (
        {"perturbations": PERTURBATIONS, "cells": lb.Labels(3)},
        lambda: make_loader(VAL, 10),
        {},
    ),
    "perturbations, an empty rank": (
        {"perturbations": PERTURBATIONS},
        lambda: make_loader(Subset(VAL, [3])),
        {},
    ),
    "slices": ({}, lambda: make_loader(make_dataset_with_slice(), 100), {}),
    "copies": ({}, lambda: make_loader(make_dataset_with_duplicates()), {}),
    "groups": ({"groups": torch.arange(101) // 4, "cells": 1}, lambda: make_loader(VAL), {}),
    "own datasets of one length": (
        {"cells": lb.Labels(3)},
        lambda: make_loader(make_rank_dataset(50)),
        NO_DISTRIBUTED_SAMPLER,
    ),
    "own datasets": (
        {"cells": lb.Labels(3)},
        lambda: make_loader(make_rank_dataset(30)),
        NO_DISTRIBUTED_SAMPLER,
    ),
    "own datasets, sharded again": ({"cells": lb.Labels(3)}, lambda: make_loader(make_rank_dataset(50)), {}),
    "whole batches": ({"cells": lb.Labels(3)}, lambda: make_loader(list(make_loader(VAL, 40)), None), {}),
    "uneven streams": ({"cells": lb.Labels(3)}, lambda: make_loader(RankShardedStream(80)), {}),
    "an empty stream": ({"cells": lb.Labels(3)}, lambda: make_loader(RankShardedStream(0)), {}),
}


class NonLoggingNet(Net):
    def validation_step(self, batch, batch_idx):
        self(batch[0])


def validate_scenario(name, **distributed_options):
    settings, make_val_loader, options = SCENARIOS[name]
    bounds = lb.GeneralizationBounds(train_data=TRAIN, **settings)
    make_trainer(bounds, **options, **distributed_options).validate(
        NonLoggingNet(), make_val_loader(), verbose=False
    )
    return bounds.report


def validate_task(name, **distributed_options):
    """Return the values of a task with per-sample statistics. In "one mask", one of two ranks has no sample."""
    function, data, settings = TASKS["masks" if name == "one mask" else name]
    bounds, rows = (
        lb.GeneralizationBounds(**settings, train_samples=0),
        range(1 if name == "one mask" else 101),
    )
    make_trainer(bounds, **distributed_options).validate(
        StepModule(function), make_loader(Subset(TensorDataset(*data), rows)), verbose=False
    )
    return bounds.report.values


TASK_NAMES = ["labels", "masks", "one mask", "regression", "tokens"]


def make_batch_norm_net():
    return Net(nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)))


def compute_metric_values(state, rank=0, world_size=1):
    metric, samples = lb.LocalBounds(5, (0, 1), **state), reference.make_samples(True)
    for offset in (0, 2) if rank == world_size - 1 else ():
        metric.update(samples[offset], samples[offset + 1], train=offset == 0)
    return [metric.compute()["bound/local_sen"].item(), metric.report()["bound/local_sen"]]


STATE_OPTIONS = [{}, {"binary": True}, {"bins": 8}]

if __name__ == "__main__":
    two_rank_options = {"devices": 2, "strategy": sys.argv[1]}
    bounds, model, fitted_trainer = fit(model=make_batch_norm_net(), **two_rank_options)
    results = {"fit": bounds.report.to_dict(), "validations": len(bounds.history)}
    torch.save(model.state_dict(), f"weights{fitted_trainer.global_rank}.pt")
    if sys.argv[1] == "ddp":
        results |= {name: validate_scenario(name, **two_rank_options).to_dict() for name in SCENARIOS}
        results["tasks"] = {name: validate_task(name, **two_rank_options) for name in TASK_NAMES}
        results["metric"] = [
            compute_metric_values(state, fitted_trainer.global_rank, 2) for state in STATE_OPTIONS
        ]
        results["evaluate"] = (
            lb.evaluate(model, None, VAL, progress=False).val_samples if fitted_trainer.global_rank else None
        )
        parts = random_split(TRAIN, [120, 80], torch.Generator().manual_seed(fitted_trainer.global_rank))
        for name, data in {"replicated": (TRAIN, StreamDataset(VAL)), "unseeded": parts}.items():
            try:
                fit(train=make_loader(data[0]), val=make_loader(data[1]), **two_rank_options)
            except ValueError as error:
                results[name] = str(error)
        dist.destroy_process_group()
    Path(f"rank{fitted_trainer.global_rank}.json").write_text(json.dumps(results))
    if sys.argv[1] == "ddp" and fitted_trainer.is_global_zero:
        for child in fitted_trainer.strategy.launcher.procs:
            child.wait()
