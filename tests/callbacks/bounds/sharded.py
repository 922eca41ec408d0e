"""Script that fits FSDP2 models on two CPU processes and writes each rank's results to a JSON file."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import Subset, SubsetRandomSampler

import lightning_bounds as lb
from tests.callbacks.bounds.helpers import TRAIN, VAL, Net, fit, make_loader, make_trainer


class SequentialWithLoss(nn.Sequential):
    """A network that computes its loss inside the sharded forward pass, as a Hugging Face model does."""

    def forward(self, x, y):
        return F.cross_entropy(super().forward(x), y)


class ShardedNet(Net):
    def configure_model(self):
        if self.trainer.world_size > 1 and not hasattr(self.net, "reshard"):
            for layer in (self.net[0], self.net[-1], self.net):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])


class InternalLossNet(ShardedNet):
    def __init__(self):
        super().__init__()
        self.net = SequentialWithLoss(*self.net)

    def training_step(self, batch, batch_idx):
        return self.net(*batch)

    validation_step = training_step


def compute_batch_errors(module, batch):
    return module(batch[0]).argmax(1) != batch[1]


# name: (module class, callback arguments, validation loader factory). Each gives the ranks uneven work.
SCENARIOS = {
    "padded": (ShardedNet, {"train_samples": 101}, lambda: make_loader(VAL, 50)),
    "the loss inside": (InternalLossNet, {"train_samples": 65, "loss": "brier"}, lambda: make_loader(VAL)),
    "a step": (ShardedNet, {"step": compute_batch_errors}, lambda: make_loader(VAL, 50)),
    "shuffled": (ShardedNet, {}, lambda: make_loader(VAL, sampler=SubsetRandomSampler(range(65)))),
    "an empty rank": (ShardedNet, {"train_samples": 1}, lambda: make_loader(Subset(VAL, [3]))),
}


def make_two_rank_options(tensor_parallel_size=1):
    sizes = {"data_parallel_size": 2 // tensor_parallel_size, "tensor_parallel_size": tensor_parallel_size}
    return {"devices": 2, "strategy": ModelParallelStrategy(**sizes, save_distributed_checkpoint=False)}


def gather_weights(model):
    return {name: weight.full_tensor() for name, weight in model.state_dict().items()}


def get_fit_error(bounds, model, **options):
    """Return the message of the `ValueError` that the fit raises, or None if it succeeds."""
    try:
        fit(bounds, model, **options)
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    results, launcher = {}, None
    for name, (module_class, settings, make_val_loader) in SCENARIOS.items():
        # The last step comes after the last validation, so the final weights are evaluated too.
        options = {"max_steps": 9, "val": make_val_loader(), "num_sanity_val_steps": 2 * (name == "padded")}
        checkpoint = ModelCheckpoint(name, monitor="risk_bound")
        bounds, model, fitted_trainer = fit(
            lb.GeneralizationBounds(**settings),
            module_class(),
            extra_callbacks=[checkpoint],
            max_epochs=3,
            **options,
            **make_two_rank_options(),
        )
        launcher, weights = launcher or fitted_trainer.strategy.launcher, gather_weights(model)
        torch.save(weights, f"{name}{fitted_trainer.global_rank}.pt")
        baseline_model = module_class()
        make_trainer(max_epochs=3, max_steps=9, **make_two_rank_options()).fit(
            baseline_model, make_loader(TRAIN), make_val_loader()
        )
        results[name] = {
            "best": bounds.best_report.to_dict(),
            "final": bounds.report.to_dict(),
            "unchanged": all(map(torch.equal, weights.values(), gather_weights(baseline_model).values())),
        }
    batch_norm_model = ShardedNet(nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)))
    results["refusals"] = [
        get_fit_error(None, batch_norm_model, **make_two_rank_options()),
        get_fit_error(None, ShardedNet(), **make_two_rank_options(2)),
        get_fit_error(
            lb.GeneralizationBounds(cells=lb.FeatureCells("net.1", 3)),
            ShardedNet(),
            **make_two_rank_options(),
        ),
    ]
    dist.destroy_process_group()
    Path(f"rank{fitted_trainer.global_rank}.json").write_text(json.dumps(results))
    for child in launcher.procs if fitted_trainer.is_global_zero else ():
        child.wait()
