"""Script that computes bounds on two simulated GPUs, whose collectives reject CPU tensors as NCCL does."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

import lightning_bounds as lb
from tests import reference
from tests.callbacks.bounds.helpers import fit
from tests.devices.simulated import simulate_device


class SimulatedDDP(DDPStrategy):
    """DDP over gloo, without `DistributedDataParallel`, which needs real CUDA streams."""

    def __init__(self):
        super().__init__(process_group_backend="gloo")

    def configure_ddp(self):
        pass

    def post_backward(self, loss):
        for weight in self.model.parameters():
            weight.grad.copy_(self.reduce(weight.grad))


def compute_metric_bound(state, device, has_samples):
    metric, samples = lb.LocalBounds(5, (0, 1), **state).to(device), reference.make_samples(True)
    for offset in (0, 2) if has_samples else ():
        metric.update(
            *(torch.as_tensor(values).to(device) for values in samples[offset : offset + 2]),
            train=offset == 0,
        )
    return metric.compute()["bound/local_sen"].item()


STATES = [{}, {"binary": True}, {"bins": 8}]

if __name__ == "__main__":
    # torch's barrier queries the CUDA driver.
    dist.barrier = lambda *_, **__: dist.all_gather_object([None] * 2, None)
    with simulate_device("cuda") as gpu:
        monitors = [ModelCheckpoint(monitor="risk_bound"), EarlyStopping("risk_bound")]
        bounds, model, trainer = fit(
            extra_callbacks=monitors, accelerator="cuda", devices=2, strategy=SimulatedDDP()
        )
        results = {
            "fit": bounds.report.to_dict(),
            "logged": trainer.callback_metrics["risk_bound"].item(),
            "metric": [compute_metric_bound(state, gpu.device, trainer.global_rank == 1) for state in STATES],
            "layers on the device": gpu.calls["linear"],
        }
    torch.save(
        {name: torch.tensor(weight.tolist()) for name, weight in model.state_dict().items()},
        f"weights{trainer.global_rank}.pt",
    )
    Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(results))
    for child in trainer.strategy.launcher.procs if trainer.is_global_zero else ():
        child.wait()
    os._exit(0)  # Tearing gloo down sometimes hangs.
