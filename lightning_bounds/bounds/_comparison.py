"""Comparison of several models on one held-out set, with paired intervals for their differences in risk."""

import math
import os
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.bounds._outcomes import SampleOutcomes
from lightning_bounds.bounds._report import BoundReport
from lightning_bounds.reporting import _bound_plots as plots
from lightning_bounds.reporting import _html_page as page
from lightning_bounds.reporting import _report_page as report_page
from lightning_bounds.reporting._report_text import GROUP_WEIGHTING_NOTE, join_with_and
from lightning_bounds.reporting._rounding import format_confidence, format_lower_bound, format_upper_bound
from lightning_bounds.reporting._table import format_table


@dataclass(frozen=True)
class Difference:
    """The risk of model `first` minus that of `second`. The interval is infinite if the loss has no range."""

    first: Hashable
    second: Hashable
    estimate: float
    lower: float
    upper: float

    @property
    def verdict(self) -> str:
        """``better`` or ``worse`` if ``first`` differs significantly from ``second``, otherwise ``cannot tell``."""
        return "better" if self.upper < 0 else "worse" if self.lower > 0 else "cannot tell"

    def __str__(self) -> str:
        verdict = f"{self.first} is {self.verdict} than {self.second}"
        if self.verdict == "cannot tell":
            verdict = f"We cannot tell whether {self.first} is better or worse than {self.second}"
        interval = (
            f"truly between {format_lower_bound(self.lower, 3)} and {format_upper_bound(self.upper, 3)}"
        )
        if math.isinf(self.upper):
            interval = "an interval needs a finite loss_range"
        return f"{verdict}: the difference in risk is about {self.estimate:.3g}, and {interval}."


@dataclass(frozen=True, repr=False)
class Comparison(Mapping[Hashable, BoundReport]):
    """The result of :func:`compare`, a mapping from model name to report. All upper bounds hold simultaneously.

    Attributes:
        reports: Each model's report, by name.
        family_lower_bound: A lower bound on the models' mean risk (Theorem 7), which holds separately with
            probability 1 - delta. It is None if the loss has no finite range.

    Example:
        >>> import torch, lightning_bounds as lb
        >>> data = (torch.randn(300, 1), torch.ones(300))
        >>> result = lb.compare({"no": lambda x: -x.abs(), "yes": torch.abs}, None, data, progress=False)
        >>> result.best, result["no"].risk_bound, result.difference("yes", "no").verdict
        ('yes', 1.0, 'better')
    """

    reports: dict[Hashable, BoundReport]
    family_lower_bound: float | None
    _outcomes: dict[Hashable, SampleOutcomes] = field(compare=False)

    def __getitem__(self, name: Hashable) -> BoundReport:
        if name not in self.reports:
            raise KeyError(f"The models are {list(self.reports)}, and none is named {name!r}.")
        return self.reports[name]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.reports)

    def __len__(self) -> int:
        return len(self.reports)

    @property
    def best(self) -> Hashable:
        """The name of the model with the lowest ``risk_bound``, or without one the lowest held-out loss.

        It is not necessarily significantly better than the others.
        """
        return min(self, key=lambda name: self[name].get_sort_key())

    def difference(self, first: Hashable, second: Hashable) -> Difference:
        """Bound the risk of ``first`` minus that of ``second``, from their paired losses.

        Each end of the interval is Gaffke's bound on (first loss - second loss + 1) / 2, at delta / 2 divided by the
        number of model pairs. The intervals of all pairs therefore hold simultaneously with probability 1 - delta,
        separately from the reports' bounds.

        Args:
            first: The name of a model.
            second: The name of the model whose risk is subtracted.

        Raises:
            ValueError: If the two models ignore the targets of different samples.
        """
        report, estimate = self[first], self[first]["estimate/val_loss"] - self[second]["estimate/val_loss"]
        first_outcomes, second_outcomes = self._outcomes[first], self._outcomes[second]
        if not np.array_equal(first_outcomes.rows.ids, second_outcomes.rows.ids):
            raise LightningBoundsError(
                f"{first} and {second} ignore different samples, so their losses cannot be paired."
            )
        if report.loss_range is None:
            return Difference(first, second, estimate, -math.inf, math.inf)
        paired_evidence, pair_delta = (
            first_outcomes.rows.compute_overall_evidence(
                (first_outcomes.unit_losses - second_outcomes.unit_losses + 1) / 2
            ),
            report.delta / max(len(self) * (len(self) - 1), 2),
        )
        lower, upper = (
            first_outcomes.width * (2 * float(compute_bound(pair_delta, False)) - 1)
            for compute_bound in (paired_evidence.lower, paired_evidence.upper)
        )
        return Difference(first, second, estimate, lower, upper)

    def table(self) -> dict[str, list[object]]:
        """Return a table with one row per model: its loss, its bounds and its verdict against ``best``."""
        best = self.best
        keys = [
            key for key in self[best].values if key.endswith("_bound") and not key.startswith("perturbed/")
        ]
        verdicts = ["" if name == best else self.difference(name, best).verdict for name in self]
        return {
            "model": list(map(str, self)),
            "held-out loss": [self[name]["estimate/val_loss"] for name in self],
            **{key: [self[name][key] for name in self] for key in keys},
            f"against {best}": list(verdicts),
        }

    def conclusion(self) -> str:
        """Return a text that says which models are significantly worse than ``best``."""
        best, delta = self.best, self[self.best].delta
        differences = [self.difference(best, name) for name in self if name != best]
        worse_models, undecided_models = (
            [
                str(difference.second)
                for difference in differences
                if (difference.verdict == "better") == is_significant
            ]
            for is_significant in (True, False)
        )
        probability_text, sentences = f"With probability {format_confidence(delta)},", []
        if differences and math.isinf(differences[0].upper):
            sentences.append(
                f"{best} has the least held-out loss. To tell whether it is surely better needs a finite loss_range."
            )
        elif len(differences) == 1:
            sentences.append(f"{probability_text} {differences[0]}" if worse_models else str(differences[0]))
        else:
            sentences += (
                [
                    f"{probability_text} {best} is better than "
                    f"{join_with_and(worse_models) if undecided_models else 'every other model'}."
                ]
                if worse_models
                else []
            )
            sentences += (
                [f"We cannot tell whether {best} is better or worse than {' or '.join(undecided_models)}."]
                if undecided_models
                else []
            )
        return " ".join(sentences if self[best].groups is None else [*sentences, GROUP_WEIGHTING_NOTE])

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the comparison as a self-contained HTML page.

        Args:
            path: A path or fsspec URL to which the page is also written.
        """
        return page.render_document("Which model is better?", self._build_page_blocks(), path)

    def _repr_html_(self) -> str:
        return page.render_fragment("Which model is better?", self._build_page_blocks())

    def _build_page_blocks(self) -> Iterator[page.Block]:
        """Yield the blocks of the HTML page: the conclusion, the differences and each model's report."""
        best = self.best
        yield page.Paragraph(self.conclusion())
        yield page.TableBlock(self.table())
        differences = [self.difference(name, best) for name in self if name != best]
        if differences and math.isfinite(differences[0].upper):
            intervals = np.array(
                [(difference.lower, difference.estimate, difference.upper) for difference in differences]
            )
            draw = partial(
                plots.plot_differences,
                [str(difference.first) for difference in differences],
                intervals,
                str(best),
            )
            yield page.FigureBlock(draw, f"Each model's risk less that of {best}")
        yield from report_page.build_assumption_blocks(self[best])
        for name, report in self.items():
            blocks: list[page.Block] = [
                report_page.build_summary_tiles(report),
                page.Paragraph(report.guarantee),
                *map(page.WarningParagraph, report.cautions),
            ]
            yield page.CollapsibleSection(
                str(name),
                [
                    *blocks,
                    *report_page.build_perturbation_blocks(report),
                    *report_page.build_error_analysis_blocks(report),
                    *report_page.build_example_blocks(report),
                ],
            )

    def __repr__(self) -> str:
        guarantee = f"{self.best}: {self[self.best].guarantee}"
        return "\n".join(
            filter(
                None, [format_table(self.table()), self.conclusion(), guarantee, *self[self.best].cautions]
            )
        )
