"""Tests of jobs that fail, and of searches that are interrupted."""

import signal
import warnings

import numpy as np
import pytest
import torch

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    QUIET_TRAINER,
    JobLog,
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    cross_validate_manually,
    fit_with_selection,
    is_in_short_fit,
    pl,
)


def test_failure_is_warned_about_before_the_next_job():
    events = JobLog()

    class FailsWhenWide(Regressor):
        def on_train_start(self):
            events.append(self.hparams.width)
            if self.hparams.width == 16:
                raise ValueError("too wide")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: "too wide" in str(message) and events.append(str(message))
        fit_with_selection(lb.Grid(width=[16, 2]), build_seeded(FailsWhenWide), stacked=False)
    (message,) = [event for event in events if isinstance(event, str)]
    assert message == "ModelSelection: width=16 failed on fold 0 and cannot win: ValueError: too wide."
    assert events.data[events.index(message) + 1] == 16


def test_failure_warnings_are_limited():
    class FailsUnlessNarrow(Regressor):
        def on_train_start(self):
            assert self.hparams.width == 1

    with pytest.warns(match="cannot win") as records:
        fit_with_selection(
            lb.Grid(width=range(1, 14)), build_seeded(FailsUnlessNarrow), cv=0.5, stacked=False
        )
    messages = [str(record.message) for record in records if "cannot win" in str(record.message)]
    assert len(messages) == 10
    assert messages[-1].endswith("Further failures are only in result.errors.")


@pytest.mark.parametrize("error_class", [torch.OutOfMemoryError, MemoryError])
def test_job_that_ran_out_of_memory_is_retried(error_class):
    attempts = JobLog()

    class RunsOutOfMemoryOnce(Regressor):
        def on_train_start(self):
            attempts.append(self.hparams.lr)
            if len(attempts) == 4 and not is_in_short_fit():
                raise error_class

    space = lb.Grid(lr=[0.001, 0.05], width=[8])
    result = fit_with_selection(space, build_seeded(RunsOutOfMemoryOnce), stacked=False).result
    expected = [cross_validate_manually(build_seeded(**candidate), create_dataset()) for candidate in space]
    np.testing.assert_allclose(result.fold_risks, expected, rtol=1e-4)
    assert attempts.data[:7] == [0.001] * 3 + [0.05] * 4


def test_candidate_that_never_fits_in_memory_is_warned_about():
    class NeedsTooMuchMemory(Regressor):
        def training_step(self, batch, batch_idx):
            if self.hparams.width > 1:
                raise torch.OutOfMemoryError("out of memory")
            return super().training_step(batch, batch_idx)

    with pytest.warns(match="width=16 failed.*OutOfMemoryError"):
        assert fit_with_selection(lb.Grid(width=[1, 16]), build_seeded(NeedsTooMuchMemory)).result.errors


@pytest.mark.parametrize("search", ["exhaustive", "forward"])
def test_interrupted_search_keeps_finished_candidates_and_restarts(search):
    interrupts = JobLog()

    class InterruptsOnce(Regressor):
        def on_train_start(self):
            if self.hparams.lr == 0.03 and not interrupts and not is_in_short_fit():
                interrupts.append(None)
                raise KeyboardInterrupt

    selection = lb.ModelSelection(lb.Grid(lr=[0.001, 0.01, 0.03]), cv=3, search=search, stacked=False)
    module, handler = build_seeded(InterruptsOnce), signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises(SystemExit):
            pl.Trainer(**QUIET_TRAINER, max_epochs=2, callbacks=[selection]).fit(module, create_loader())
    finally:
        signal.signal(signal.SIGINT, handler)
    result = selection.result
    expected = [cross_validate_manually(build_seeded(lr=lr), create_dataset()) for lr in (0.001, 0.01)]
    np.testing.assert_allclose(result.fold_risks, expected, rtol=1e-4)
    assert (result.best, result.exact, result.interval) == ({"lr": 0.01}, False, None)
    assert "interrupted" in str(result)
    assert module.hparams.lr == 0.1

    pl.Trainer(**QUIET_TRAINER, max_epochs=2, callbacks=[selection]).fit(module, create_loader())
    assert selection.result.best == {"lr": 0.03}
