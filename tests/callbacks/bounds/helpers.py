"""Shared datasets, module and Trainer factory for the tests of `GeneralizationBounds`."""

from queue import SimpleQueue

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import lightning_bounds as lb
from tests import reference

QUIET_TRAINER_OPTIONS = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


def make_blobs(size, seed):
    """Return a dataset of three Gaussian classes in six dimensions."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(3, (size,), generator=generator)
    return TensorDataset(torch.randn(size, 6, generator=generator) + 2 * F.one_hot(y, 6), y)


TRAIN, VAL, TEST = make_blobs(200, 0), make_blobs(101, 1), make_blobs(77, 2)


def make_loader(dataset, batch_size=32, **options):
    return DataLoader(dataset, batch_size, **options)


class StreamDataset(IterableDataset):
    def __init__(self, dataset):
        self.rows = list(dataset)

    def __iter__(self):
        return iter(self.rows)


class Net(L.LightningModule):
    def __init__(self, net: nn.Module | None = None, lr: float = 0.1):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.lr = net or nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3)), lr

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def make_trainer(*callbacks, namespace=L, **options):
    has_checkpoint_callback = any("Checkpoint" in type(callback).__name__ for callback in callbacks)
    defaults = {**QUIET_TRAINER_OPTIONS, "max_epochs": 2, "enable_checkpointing": has_checkpoint_callback}
    return namespace.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def fit(bounds=None, model=None, train=None, val=None, extra_callbacks=(), ckpt_path=None, **options):
    """Fit `model` with the callback `bounds`, and return the callback, the module and the Trainer."""
    bounds, model = bounds or lb.GeneralizationBounds(), Net() if model is None else model
    pl_trainer = make_trainer(bounds, *extra_callbacks, **options)
    train, val = make_loader(TRAIN) if train is None else train, make_loader(VAL) if val is None else val
    pl_trainer.fit(model, train, val, ckpt_path=ckpt_path)
    return bounds, model, pl_trainer


def compute_errors(model, dataset):
    """Return a boolean array that marks the samples of `dataset` that `model` misclassifies."""
    x, y = dataset.tensors if isinstance(dataset, TensorDataset) else next(iter(make_loader(dataset, 10**6)))
    with torch.no_grad():
        return (model.eval()(x).argmax(1) != y).numpy()


def compute_expected_bound(model, delta, dataset=VAL):
    """Return the Clopper-Pearson upper bound on the error of `model`, with failure probability `delta`."""
    is_error = compute_errors(model, dataset)
    return reference.clopper_pearson(is_error.sum(), len(is_error), delta)


def count_network_rows(layer):
    """Return a function that returns how many rows `layer` and its replicas have processed since this call."""
    queue = SimpleQueue()  # A replica would get its own copy of a list.
    layer.register_forward_hook(lambda layer, inputs, output: queue.put(len(output)))
    return lambda: sum(queue.get() for _ in range(queue.qsize()))


def have_equal_weights(first, second):
    return all(
        torch.equal(a, b)
        for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )
