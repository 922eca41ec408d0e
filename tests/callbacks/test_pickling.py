"""Both callbacks, and the module that they observe, can be pickled and copied in every hook."""

import copy
import pickle

import pytest
from lightning.pytorch.callbacks import Callback, LambdaCallback

import lightning_bounds as lb
from tests.callbacks.bounds.helpers import TEST, TRAIN, VAL, Net, make_loader, make_trainer

HOOK_NAMES = [name for name in vars(Callback) if name.startswith("on_")]
CLONE_FUNCTIONS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("clone", CLONE_FUNCTIONS, ids=["deepcopy", "pickle"])
def test_cloning_callbacks_in_every_hook_keeps_results(clone):
    def fit_and_clone(hook_names):
        callbacks, clones = [lb.ModelSelection(lb.Grid(lr=[1e-6, 0.1]), cv=2), lb.GeneralizationBounds()], []
        probe = LambdaCallback(**dict.fromkeys(hook_names, lambda *_: clones.append(clone(callbacks))))
        pl_trainer, module = make_trainer(*callbacks, probe, max_epochs=1), Net()
        pl_trainer.fit(module, make_loader(TRAIN, 100), make_loader(VAL, 60))
        pl_trainer.test(module, make_loader(TEST), verbose=False)
        selection, bounds = clones[-1]
        return selection.result.fold_risks.tolist(), bounds.report, bounds.test_report

    assert fit_and_clone(HOOK_NAMES) == fit_and_clone(["on_test_end"])


class CountingNet(Net):
    step_count = 0

    def validation_step(self, batch, batch_idx):
        self.step_count += 1
        super().validation_step(batch, batch_idx)

    def log(self, *args, **kwargs):
        pass


@pytest.mark.parametrize("clone", CLONE_FUNCTIONS, ids=["deepcopy", "pickle"])
def test_module_cloned_before_validation_step_runs_its_own_step(clone):
    clones, module = [], CountingNet()
    probe = LambdaCallback(on_validation_batch_start=lambda *_: clones.append(clone(module)))
    make_trainer(lb.GeneralizationBounds(), probe, max_epochs=1).fit(
        module, make_loader(TRAIN), make_loader(VAL)
    )
    duplicate, expected = clones[0], (module.step_count, clones[0].step_count + 1)
    duplicate.validation_step(VAL[:4], 0)
    assert (module.step_count, duplicate.step_count) == expected
