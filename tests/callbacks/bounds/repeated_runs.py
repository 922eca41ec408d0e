"""Script that repeats fits on two CPU processes and writes each rank's results to a JSON file."""

import json
import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist

import lightning_bounds as lb
from tests.callbacks.bounds.helpers import Net, fit, make_blobs, make_loader, make_trainer

if __name__ == "__main__":
    options = {"devices": 2, "strategy": sys.argv[1], "max_epochs": 1}
    bounds, results = lb.GeneralizationBounds(groups=np.arange(101) // 3), {"shares": [], "errors": []}
    for learning_rate in (0.1, 0.2):
        _, model, trainer = fit(bounds, Net(lr=learning_rate), val=make_loader(make_blobs(101, 1)), **options)
        results["shares"].append(bounds.report.share)
    if sys.argv[1] == "ddp":
        for data, groups in ((make_blobs(200, 0), None), (make_blobs(101, 2), np.arange(101) // 3)):
            try:
                make_trainer(lb.GeneralizationBounds(groups=groups), **options).test(model, make_loader(data))
            except ValueError as error:
                results["errors"].append(str(error))
        dist.destroy_process_group()
    Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(results))
    if sys.argv[1] == "ddp" and trainer.is_global_zero:
        for child in trainer.strategy.launcher.procs:
            child.wait()
