"""The package's own passes run on replicas, inside the user's hooks, and leave the module and its files alone."""

import copy
import shutil
import threading
from pathlib import Path
from queue import SimpleQueue

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn

import lightning_bounds as lb
from lightning_bounds.scoring._replica import Replica
from tests.callbacks.bounds.helpers import (
    TRAIN,
    VAL,
    Net,
    compute_errors,
    fit,
    have_equal_weights,
    make_blobs,
    make_loader,
    make_trainer,
)

pytestmark = pytest.mark.usefixtures("seeded_torch")
EVENTS = []


def swap_by_copy(module):
    state = copy.deepcopy(module.net.state_dict())
    module.net.load_state_dict(module.average.state_dict())
    module.average.load_state_dict(state)


def swap_by_assignment(module):
    for first, second in zip(module.net.parameters(), module.average.parameters(), strict=True):
        first.data, second.data = second.data, first.data


def swap_layers(module):
    module.net, module.average = module.average, module.net


def make_averaging_module(hooks):
    """Return a module whose `average` is untrained, and so much worse than its `net` after a fit."""
    module = type("AveragingNet", (Net,), hooks)()
    module.average = copy.deepcopy(module.net).requires_grad_(False)
    return module


@pytest.mark.parametrize("swap", [swap_by_copy, swap_by_assignment, swap_layers])
@pytest.mark.parametrize("owner", ["module", "batch hooks", "callback"])
def test_weights_that_hooks_swap_in_are_evaluated(swap, owner):
    class SwapWeights(L.Callback):
        def on_validation_start(self, trainer, module):
            swap(module)

        on_validation_end = on_validation_start

    hooks = {
        "module": dict.fromkeys(["on_validation_start", "on_validation_end"], swap),
        "batch hooks": dict.fromkeys(
            ["on_validation_batch_start", "on_validation_batch_end"], lambda self, *_: swap(self)
        ),
    }.get(owner, {})
    callbacks, model = [SwapWeights()] if owner == "callback" else [], make_averaging_module(hooks)
    options = {"max_steps": 17, "max_epochs": 9, "num_sanity_val_steps": 0}
    report = fit(model=model, extra_callbacks=callbacks, **options)[0].report
    expected = compute_errors(model.average, VAL).mean()
    assert expected > compute_errors(model.net, VAL).mean() + 0.2
    assert (report.step, report["estimate/val_loss"]) == (17, pytest.approx(expected))
    if hooks:
        assert lb.evaluate(model, TRAIN, VAL, progress=False)["estimate/val_loss"] == pytest.approx(expected)
    make_trainer(*callbacks, **options).fit(
        baseline := make_averaging_module(hooks), make_loader(TRAIN), make_loader(VAL)
    )
    assert have_equal_weights(model, baseline)


def enable_dropout_after_eval(module):
    L.LightningModule.on_validation_model_eval(module)
    module.net[1].train()


@pytest.mark.parametrize(
    "hooks",
    [
        {"on_validation_epoch_start": lambda self: self.trainer.sanity_checking or self.net[1].train()},
        {"on_validation_model_eval": enable_dropout_after_eval},
    ],
)
def test_compare_applies_the_hooks_of_each_model(hooks):
    def make_network():
        return nn.Sequential(nn.Linear(6, 3, bias=False), nn.Dropout(1.0))

    models, dataset = (
        [type("DropoutNet", (Net,), hooks)(make_network()), Net(make_network())],
        make_blobs(500, 1),
    )
    comparison = lb.compare(models, None, dataset, progress=False)
    assert all(layer.training for model in models for layer in model.modules())
    # With every output dropped, the first class is predicted.
    assert comparison[0]["estimate/val_loss"] == pytest.approx(
        (dataset.tensors[1] != 0).double().mean().item()
    )
    assert comparison[1]["estimate/val_loss"] == pytest.approx(compute_errors(models[1], dataset).mean())


def test_evaluate_inside_a_validation_does_not_repeat_the_hooks():
    def evaluate_and_swap(module):
        module.report = lb.evaluate(module, None, VAL, progress=False)
        swap_by_copy(module)

    model = make_averaging_module(
        {"on_validation_epoch_start": swap_by_copy, "on_validation_epoch_end": evaluate_and_swap}
    )
    make_trainer(max_epochs=1).fit(model, make_loader(TRAIN), make_loader(VAL))
    assert model.report["estimate/val_loss"] == pytest.approx(compute_errors(model.average, VAL).mean())


def test_hooks_do_not_change_the_optimizer_or_freeze_the_weights():
    def switch_optimizer(module):
        module.optimizers().param_groups[0]["is_training"] = False
        module.requires_grad_(False)

    def restore_optimizer(module):
        module.optimizers().param_groups[0]["is_training"] = True
        module.requires_grad_(True)

    hooks = {"on_validation_start": switch_optimizer, "on_validation_end": restore_optimizer}
    bounds, model, trainer = fit(
        model=type("SwitchingNet", (Net,), hooks)(), max_steps=10, num_sanity_val_steps=0
    )
    assert bounds.report.step == 10
    assert trainer.optimizers[0].param_groups[0]["is_training"]
    assert all(weight.requires_grad for weight in model.parameters())


def test_hooks_do_not_change_optimizer_state_or_remove_forward_hooks():
    class AdamNet(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

        def on_train_start(self):
            self.handle = self.net.register_forward_hook(lambda layer, inputs, output: 2 * output)

        def on_validation_start(self):
            self.handle.remove()
            for state in self.trainer.optimizers[0].state.values():
                state["exp_avg"].neg_()

        def on_validation_end(self):
            self.on_validation_start()
            self.on_train_start()

    def fit_and_read(*callbacks):
        model, trainer = AdamNet(), make_trainer(*callbacks, max_steps=10, num_sanity_val_steps=0)
        trainer.fit(model, make_loader(TRAIN), make_loader(VAL))
        return model(VAL.tensors[0]), [state["exp_avg"] for state in trainer.optimizers[0].state.values()]

    torch.testing.assert_close(
        fit_and_read(bounds := lb.GeneralizationBounds()), fit_and_read(), rtol=0, atol=0
    )
    assert bounds.report.step == 10


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: open(path, "w").close(),
        lambda path: path.write_text(""),
        lambda path: np.save(path, np.zeros(3)),
        lambda path: torch.save({}, path),
    ],
    ids=["open", "pathlib", "numpy", "torch"],
)
def test_hooks_do_not_overwrite_files(write_file):
    (path := Path("results.npy")).write_text("results")
    model = make_averaging_module({"on_validation_start": lambda self: (write_file(path), swap_layers(self))})
    model.net[2].weight.data.neg_()
    report = lb.evaluate(model, None, VAL, progress=False)
    assert report["estimate/val_loss"] == pytest.approx(compute_errors(model.average, VAL).mean())
    assert path.read_text() == "results"


def test_hook_is_stopped_before_it_deletes_files():
    class CleaningNet(Net):
        def on_validation_start(self):
            shutil.rmtree("outputs", ignore_errors=True)

        def on_validation_end(self):
            Path("outputs").mkdir()
            Path("outputs/results.txt").write_text("results")

    with pytest.warns(UserWarning, match="final weights have no report"):
        bounds, model, _ = fit(model=CleaningNet(), max_steps=10, num_sanity_val_steps=0)
    assert bounds.report.step == 7
    with pytest.raises(ValueError, match="on_validation_start calls .* pass the module's forward method"):
        lb.evaluate(model, None, VAL, progress=False)
    report = lb.evaluate(model.forward, None, VAL, progress=False)
    assert report["estimate/val_loss"] == pytest.approx(compute_errors(model, VAL).mean())
    assert Path("outputs/results.txt").read_text() == "results"


def test_appends_of_another_thread_are_kept():
    requests, replies = SimpleQueue(), SimpleQueue()

    class MonitoredNet(Net):
        class_events: list = []

        def record_event(self):
            for events in (self.events, self.class_events, EVENTS):
                events.append("monitor")

        def forward(self, x):
            for events in (self.events, self.class_events, EVENTS):
                events.append("step")
            requests.put(True)
            replies.get(timeout=10)
            return self.net(x)

    def serve_requests():
        while requests.get():
            model.record_event()
            served.append(None)
            replies.put(None)

    model, served, thread = MonitoredNet(), [], threading.Thread(target=serve_requests)
    model.events = []
    EVENTS.clear()
    thread.start()
    try:
        lb.evaluate(model, TRAIN, VAL, progress=False)
    finally:
        requests.put(False)
        thread.join()
    assert model.events == MonitoredNet.class_events == EVENTS == ["monitor"] * len(served) != []


def test_overlapping_replicas_of_two_threads_restore_the_class():
    attributes, has_started, may_finish = dict(vars(Net)), threading.Event(), threading.Event()

    def hold_replica():
        with Replica([Net()]).activate():
            has_started.set()
            may_finish.wait(10)

    with Replica([Net()]).activate():
        (thread := threading.Thread(target=hold_replica)).start()
        has_started.wait(10)
    may_finish.set()
    thread.join()
    assert dict(vars(Net)) == attributes


@pytest.mark.parametrize("part", ["module", "network", "in place"])
def test_replica_of_a_compiled_module_compiles_nothing(part):
    graphs, model = SimpleQueue(), Net()
    expected = compute_errors(model, VAL).mean()

    def count_graph(graph, example_inputs):
        graphs.put(None)
        return graph.forward

    if part == "module":
        model = torch.compile(model, backend=count_graph)
    elif part == "network":
        model.net = torch.compile(model.net, backend=count_graph)
    else:
        model.compile(backend=count_graph)
    assert lb.evaluate(model, None, VAL, progress=False)["estimate/val_loss"] == pytest.approx(expected)
    assert graphs.empty()


def test_replica_shares_weights_and_data():
    model = Net()
    model.dataset, model.table, model.lock, model.counts = (
        TRAIN,
        torch.zeros(2**21),
        threading.Lock(),
        torch.zeros(3),
    )
    model.weights = model.state_dict()
    duplicate = Replica([model]).replicate(model)
    assert all(getattr(duplicate, name) is getattr(model, name) for name in ("dataset", "table", "lock"))
    assert list(map(id, duplicate.parameters())) == list(map(id, model.parameters()))
    assert duplicate.weights["net.0.bias"].data_ptr() == model.net[0].bias.data_ptr()
    assert duplicate.counts.data_ptr() != model.counts.data_ptr()
    assert not set(duplicate.modules()) & set(model.modules())


def test_hook_that_reads_back_its_own_file_is_not_given_stale_content(tmp_path):
    def copy_through_file(module):
        torch.save(module.net.state_dict(), tmp_path / "weights.pt")
        module.average.load_state_dict(torch.load(tmp_path / "weights.pt"))

    def negate_weights(module):
        for weight in module.net.parameters():
            weight.data.neg_()

    model = make_averaging_module({"on_validation_start": copy_through_file, "on_train_end": negate_weights})
    with pytest.warns(match="final weights have no report.*save and then load"):
        fit(model=model, max_epochs=1, num_sanity_val_steps=0)
    with pytest.raises(ValueError, match="save and then load"):
        lb.evaluate(model, None, VAL, progress=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_hook_may_read_a_loader_with_workers():
    def swap_after_reading(module):
        loader = torch.utils.data.DataLoader(VAL, 100, num_workers=1, multiprocessing_context="fork")
        assert sum(len(labels) for _, labels in loader) == len(VAL)
        swap_by_copy(module)

    model = make_averaging_module({"on_validation_start": swap_after_reading})
    report = lb.evaluate(model, None, VAL, progress=False)
    assert report["estimate/val_loss"] == pytest.approx(compute_errors(model.average, VAL).mean())
