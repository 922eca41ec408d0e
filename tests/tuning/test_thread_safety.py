"""Tests that a search changes no process-wide state for other threads, during the search or after it."""

import logging
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import dropout

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    Regressor,
    build_seeded,
    create_loader,
    get_fold_risks,
    get_job_group,
    pl,
)

TIMEOUT_SECONDS = 60
#: Functions that each job's training_step calls. Jobs get copies of the module, so it cannot hold them.
STEP_HOOKS = threading.local()


class HookedRegressor(Regressor):
    def training_step(self, batch, batch_idx):
        STEP_HOOKS.call(self)
        return super().training_step(batch, batch_idx)


class DropoutRegressor(Regressor):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.2, self.training))


class FixedRateRegressor(Regressor):
    def __init__(self):
        super().__init__()

    def configure_optimizers(self):
        STEP_HOOKS.call(self)
        return torch.optim.SGD(self.parameters(), lr=0.5)


def run_search(module, hook=None, **options):
    STEP_HOOKS.call = hook
    selection = lb.ModelSelection(lb.Grid(lr=[0.01, 0.1]), loss="squared_error", cv=3, **options)
    pl.Trainer(**QUIET_TRAINER, max_epochs=2, limit_val_batches=0, callbacks=[selection]).fit(
        module, create_loader()
    )
    return selection


def run_in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result(TIMEOUT_SECONDS)


def is_job(module):
    return not any(isinstance(callback, lb.ModelSelection) for callback in module.trainer.callbacks)


def get_process_state():
    levels = [logging.getLogger(name).level for name in ("lightning.pytorch", "lightning.fabric")]
    functions = F.linear, F.dropout, torch.optim.Optimizer.__init__, dict(vars(torch.Tensor))
    return levels, functions, dict(os.environ)


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True])
def test_concurrent_searches_restore_process_state(stacked):
    expected_nodes = get_fold_risks(run_search(build_seeded(DropoutRegressor), stacked=stacked)).keys()
    expected_state, modules = get_process_state(), [build_seeded(DropoutRegressor) for _ in range(3)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with ThreadPoolExecutor(len(modules)) as executor:
            selections = list(executor.map(lambda module: run_search(module, stacked=stacked), modules))
        warnings.warn("after the searches", stacklevel=1)
    assert "after the searches" in [str(warning.message) for warning in caught]
    assert get_process_state() == expected_state
    for selection in selections:
        assert (get_fold_risks(selection).keys(), selection.result.errors) == (expected_nodes, [])


def test_only_job_messages_are_suppressed(caplog, monkeypatch):
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])

    def emit_messages(text):
        warnings.warn(text, stacklevel=1)
        logger.warning(text)

    def emit_from_both_threads(module):
        if is_job(module):
            emit_messages("from a job")
            run_in_thread(emit_messages, "from another thread")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected_filters = list(warnings.filters)
        run_search(build_seeded(HookedRegressor), emit_from_both_threads, stacked=False)
        assert warnings.filters == expected_filters
    for messages in ([str(warning.message) for warning in caught], caplog.messages):
        assert {text for text in messages if text.startswith("from ")} == {"from another thread"}


def test_catch_warnings_outliving_job_does_not_restore_suppression():
    contexts = []

    def enter_context_once(module):
        if not contexts:
            contexts.append(warnings.catch_warnings())
            run_in_thread(contexts[0].__enter__)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_search(build_seeded(HookedRegressor), enter_context_once, stacked=False)
        contexts[0].__exit__()
        warnings.warn("after the search", stacklevel=1)
    assert str(caught[-1].message) == "after the search"


def test_other_thread_sees_original_torch_during_stacked_step():
    def inspect_torch():
        return (
            [dict(vars(owner)) for owner in (torch.Tensor, F, torch.backends.mha)],
            [torch.zeros, torch.flatten, dropout, sys.gettrace()],
            torch.overrides.has_torch_function((torch.ones(1),)),
        )

    def compare_in_other_thread(module):
        if torch._C._functorch.is_batchedtensor(module.net[0].weight):
            assert sys.gettrace() is expected_tracer
            comparisons.append(run_in_thread(inspect_torch) == expected_state)

    expected_state, expected_tracer, comparisons = run_in_thread(inspect_torch), sys.gettrace(), []
    selection = run_search(build_seeded(HookedRegressor), compare_in_other_thread, stacked=True)
    assert get_job_group(selection).executor == "stacked"
    assert set(comparisons) == {True}


def test_other_thread_optimizer_keeps_learning_rate():
    rates = set()

    def create_optimizer(module):
        optimizer = run_in_thread(torch.optim.SGD, [torch.zeros(1)], 0.25)
        rates.add(optimizer.defaults["lr"])

    run_search(build_seeded(FixedRateRegressor), create_optimizer, stacked=False)
    assert rates == {0.25}
