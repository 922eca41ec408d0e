"""The result of a model selection, with its tables, plots and serialization."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_bounds import _argument_checks as checks
from lightning_bounds import _storage as storage
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._extras import import_optional
from lightning_bounds.data._arrays import Array
from lightning_bounds.reporting import _html_page as page
from lightning_bounds.reporting import _result_page as result_page
from lightning_bounds.reporting import _selection_plots as plots
from lightning_bounds.reporting._candidate_format import (
    decode_candidate,
    encode_candidate,
    format_count,
    format_label,
)
from lightning_bounds.reporting._parameter_plots import plot_risks_by_parameter
from lightning_bounds.reporting._table import format_table, format_value
from lightning_bounds.selection import _result_schema as result_schema
from lightning_bounds.selection._fold_fits import FoldAccess, FoldFits
from lightning_bounds.selection._parameters import build_parameter_columns, is_parameter_dict
from lightning_bounds.selection._selection_rules import MODE_SIGNS, compute_standard_errors
from lightning_bounds.selection.spaces._extended_grid import BaselineNode, extend_with_baseline
from lightning_bounds.selection.spaces._space import Node, Space
from lightning_bounds.selection.spaces._variables import Variable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from optuna import Study
    from optuna.storages import BaseStorage

_FORMAT = ("selection", 3)
_PLAIN_FIELDS = (
    "exact",
    "search",
    "rule",
    "loss",
    "delta",
    "seconds",
    "notes",
    "warnings",
    "chosen_rows",
    "margin",
    "mode",
)
_MAX_HASSE_NODES = 128


class JobError(NamedTuple):
    """A fit that failed, or whose risk was not finite: an item of `SelectionResult.errors`."""

    node: Node
    fold: int
    message: str


class JobGroup(NamedTuple):
    """Jobs of a `ModelSelection` that ran in the same way: an item of `SelectionResult.job_groups`.

    Attributes:
        executor: `"stacked"`, `"trainer"`, or `"journal"` for jobs whose scores were read from the journal.
        fallback_reason: Why the jobs were not stacked, such as `"too_large"`. None if no stack declined them.
        detail: The hook, layer or error that `fallback_reason` refers to, or an empty string.
        job_count: The number of jobs.
    """

    executor: str
    fallback_reason: str | None
    detail: str
    job_count: int


class Stop(NamedTuple):
    """The state of a pruned candidate: its amount of training in folds, and its last risk."""

    trained: float
    risk: float


@dataclass(kw_only=True, eq=False, repr=False)
class SelectionResult(FoldAccess):
    """The selected model, and the risk of every candidate that the search scored.

    Attributes:
        nodes: The scored candidates, in the order of scoring.
        fold_risks: Their validation risks, a column for each fold that was used, with NaN for a missing fit.
        complexities: Their complexities.
        chosen_rows: The indices of `ties` in `nodes`.
        exact: Whether the search proved that no candidate has a smaller estimated risk.
        loss: The name of the loss, or of the score.
        mode: `"max"` if a score was maximised. Every risk is then the negated score.
        margin: The half-width of `interval`, or None. It holds for all candidates simultaneously.
        delta: The probability that `interval` is false.
        loss_range: The range of the loss, if it is finite.
        errors: The fits that failed. Their candidates cannot be selected.
        stopped: A `Stop` for each pruned candidate, by its index in `nodes`. These cannot be selected either.
        variable_wins: After a ranked search, the number of folds that kept each variable, if it is not 0.
        notes: Messages about the search, such as why there is no interval.
        warnings: The `notes` that report a problem, such as a failed fit or a winner at the edge of a range.
        job_groups: How the jobs of a `ModelSelection` ran, largest group first. It is not serialized.
        seconds: The duration of the search.
        space_size: The number of candidates in the space, which may be `inf` for a `SearchSpace`.
        column_names: The names of a data frame's columns, if the space refers to them by index.
        space: The space. It is not serialized.
        model: The final fit. It is not serialized.

    Example:
        >>> from lightning_bounds.selection import Subsets, run_selection
        >>> scorer = lambda nodes: [[len(set(node) ^ {0, 2})] for node in nodes]
        >>> result = run_selection(Subsets(3), "exhaustive", scorer)
        >>> result.best, result.risk, result.exact
        ((0, 2), 0.0, True)
        >>> SelectionResult.from_json(result.to_json()).table["node"][0]
        (0, 2)
    """

    nodes: list[Node]
    fold_risks: np.ndarray
    complexities: np.ndarray
    chosen_rows: list[int]
    exact: bool
    search: str
    rule: str
    space_size: float
    loss: str | None = None
    mode: str = "min"
    loss_range: tuple[float, float] | None = None
    margin: float | None = None
    delta: float = 0.05
    seconds: float = 0.0
    errors: list[JobError] = field(default_factory=list)
    stopped: dict[int, Stop] = field(default_factory=dict)
    variable_wins: dict[Variable, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    job_groups: list[JobGroup] = field(default_factory=list)
    column_names: list[Variable] | None = None
    labels: list[str] | None = None
    space: Space | None = None
    model: Any = None
    fold_fits: FoldFits | None = None

    @property
    def best(self) -> Node:
        """The selected candidate, which is the first of `ties`."""
        return self.nodes[self.chosen_rows[0]]

    @property
    def best_names(self) -> Node:
        """`best`, with a data frame's column names instead of indices."""
        return self.named(self.best)

    @property
    def ties(self) -> list[Node]:
        """The candidates that tie with `best` in both risk and complexity, in the space's order."""
        return [self.nodes[row] for row in self.chosen_rows]

    @property
    def risk(self) -> float:
        """The mean validation loss of `best`. As a minimum over candidates, it is an optimistic estimate."""
        return float(self.fold_risks[self.chosen_rows[0]].mean())

    @property
    def fold_count(self) -> int:
        """The number of folds on which `best` was selected. Under `max_seconds`, halving may use only the first few."""
        return self.fold_risks.shape[1]

    @property
    def score(self) -> float:
        """The mean score of `best` with the scorer's sign: `risk`, or `-risk` if `mode` is `"max"`."""
        return MODE_SIGNS[self.mode] * self.risk

    @property
    def measure(self) -> str:
        """The quantity that tables, text and plots show: `"risk"`, or `"score"` if `mode` is `"max"`."""
        return "score" if self.mode == "max" else "risk"

    @property
    def std_error(self) -> float:
        """The standard error of `risk` over the folds; NaN for a hold-out."""
        return float(compute_standard_errors(self.fold_risks[self.chosen_rows[0]]))

    @property
    def interval(self) -> tuple[float, float] | None:
        """A confidence interval, at level 1 - `delta`, for the mean true risk of the fold fits of `best`.

        It accounts for the selection, and does not cover the final fit. If it is None, `notes` gives the reason.
        """
        if self.margin is None or self.loss_range is None:
            return None
        low, high = self.loss_range
        return max(low, self.risk - self.margin), min(high, self.risk + self.margin)

    @cached_property
    def ranking(self) -> np.ndarray:
        """The indices into `nodes`, best first: `ties`, completed candidates by risk, pruned ones, then failed ones."""
        trained, risks = self._get_training_progress()
        order = np.lexsort((self.complexities, risks, -trained, np.isnan(risks)))
        return np.concatenate([self.chosen_rows, order[~np.isin(order, self.chosen_rows)]])

    @cached_property
    def table(self) -> dict[str, Any]:
        """The scored candidates as columns for `pandas.DataFrame`, in the order of `ranking`.

        Candidates that are dicts have a column for each parameter. It is named `param_<name>` if another column has
        the parameter's name.
        """
        columns = self._build_columns(self.ranking)
        parameters = build_parameter_columns(columns["node"])
        for name, column in parameters.items():
            while name in columns:
                name = f"param_{name}"
            columns[name] = column
        if self.column_names is not None:
            columns["names"] = [self.named(candidate) for candidate in columns["node"]]
        return columns

    def named(self, node: Node) -> Node:
        """Return `node` with a data frame's column names instead of indices."""
        if self.column_names is None:
            return node
        return tuple(
            [self.named(item) if isinstance(item, tuple) else self.column_names[item] for item in node]
        )

    def label(self, row: int) -> str:
        """Return the name of `nodes[row]`, with the data's column names if it had any."""
        if self.labels is not None:
            return self.labels[row]
        return (format_label if self.space is None else self.space.label)(self.named(self.nodes[row]))

    def summary(self, rows: int = 10) -> str:
        """Return a text summary of the selection, followed by the first `rows` rows of `table`."""
        exactness = "exact" if self.exact else "not exact"
        population = "sampled" if self.space_size == math.inf else f"of {format_count(self.space_size)}"
        lines = [
            f"Selected {self.label(self.chosen_rows[0])}",
            f"Estimated {self.measure} {format_value(self.score)}" + (f" ({self.loss})" if self.loss else ""),
            f"Scored {len(self.nodes):,} {population} nodes ({self.search}, {exactness}); rule {self.rule}",
        ]
        if len(self.chosen_rows) > 1:
            lines.append(f"{len(self.chosen_rows):,} nodes tie")
        if self.interval is not None:
            # Rounded outwards, so that what is printed is true as well.
            low, high = np.floor(self.interval[0] * 1e4) / 1e4, np.ceil(self.interval[1] * 1e4) / 1e4
            lines.append(f"True risk of its fold fits: {low:.4f} to {high:.4f} (delta = {self.delta:g})")
        shown_rows = self.ranking[:rows]
        columns = self._build_columns(shown_rows)
        table = {"node": [self.label(row) for row in shown_rows]}
        table |= {name: columns[name] for name in columns if name != "node" and not name.startswith("fold_")}
        return "\n".join([*lines, *self.notes, "", format_table(table)])

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the result as a self-contained HTML page, and write it to `path` if that is given."""
        return page.render_document("Which model was selected?", self._build_page_blocks(), path)

    def _repr_html_(self) -> str:
        """Return the result as an HTML fragment, which Jupyter displays."""
        return page.render_fragment("Which model was selected?", self._build_page_blocks())

    def _build_page_blocks(self) -> Iterator[page.Block]:
        """Return the headings, paragraphs, tables and figures of the result's HTML page."""
        scores = MODE_SIGNS[self.mode] * self.fold_risks
        return result_page.build_result_blocks(self, scores.mean(axis=1), compute_standard_errors(scores))

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"SelectionResult(best={self.best!r}, {self.measure}={self.score:.6g}, exact={self.exact})"

    def predict(self, X: Array) -> Array:
        """Return the predictions of the final fit for the inputs `X`. Raise `ValueError` if `model` is None."""
        if self.model is None:
            raise LightningBoundsError(
                "This result holds no fitted model: JSON keeps none, and a callback leaves the "
                "winner in your module. Fit `result.best` to predict."
            )
        return self.model.predict(X)

    def plot(self, by: str | None = None) -> "Figure":
        """Plot the estimated risk of the candidates.

        Args:
            by: `"parameter"` draws a panel for each parameter, and is the default if the candidates are dicts.
                `"complexity"` plots against the complexity, or by name if all candidates are equally complex.
        """
        has_parameters = all(map(is_parameter_dict, self.nodes)) and any(self.nodes)
        choices = ["parameter", "complexity"] if has_parameters else ["complexity"]
        measure = f"estimated {self.measure}" + (f" ({self.loss})" if self.loss else "")
        if checks.validate_choice("by", by or choices[0], choices) == "parameter":
            risks = MODE_SIGNS[self.mode] * self._get_training_progress()[1]
            rows = self.ranking[np.isfinite(risks[self.ranking])]
            candidates, is_stopped = [self.nodes[row] for row in rows], np.isin(rows, list(self.stopped))
            return plot_risks_by_parameter(candidates, risks[rows], is_stopped, self.label(rows[0]), measure)
        risks = MODE_SIGNS[self.mode] * self.fold_risks.mean(axis=1)
        rows = self.ranking[np.isfinite(risks[self.ranking])]
        if np.ptp(self.complexities[rows]):
            return plots.plot_risks_by_complexity(
                risks[rows], self.complexities[rows], self.std_error, self.label(rows[0]), measure, self.mode
            )
        rows = rows[: plots.MAX_NAMED_ROWS]
        std_errors = compute_standard_errors(self.fold_risks[rows])
        return plots.plot_risks_by_name(risks[rows], std_errors, list(map(self.label, rows)), measure)

    def plot_hasse(self, space: Space | None = None) -> "Figure":
        """Plot the Hasse diagram of a small space, coloured by risk. A result read from JSON needs `space`."""
        space = self.space if space is None else extend_with_baseline(space, self.nodes)
        if space is None:
            raise LightningBoundsError("A result read from JSON has no space: call plot_hasse(space).")
        if space.size > _MAX_HASSE_NODES:
            raise LightningBoundsError(
                f"A Hasse diagram is legible up to {_MAX_HASSE_NODES} nodes. Use plot() for this space."
            )
        candidates = sorted(space, key=space.complexity)
        keys = list(map(space.key, candidates))
        risk_by_key = dict(
            zip(map(space.key, self.nodes), MODE_SIGNS[self.mode] * self.fold_risks.mean(axis=1), strict=True)
        )
        for row in self.stopped:
            del risk_by_key[space.key(self.nodes[row])]
        labels = [space.label(self.named(candidate)) for candidate in candidates]
        lower_indices = [
            [keys.index(space.key(lower)) for lower in space.below(candidate)] for candidate in candidates
        ]
        return plots.plot_hasse_diagram(
            labels,
            lower_indices,
            list(map(risk_by_key.get, keys)),
            keys.index(space.key(self.best)),
            self.mode,
        )

    def to_optuna_study(
        self,
        storage: "str | BaseStorage | None" = None,
        study_name: str | None = None,
        *,
        stopped: str = "pruned",
    ) -> "Study":
        """Return an Optuna study with a trial for each of `nodes`, for Optuna's plots, importances and dashboard.

        A candidate that completed all folds is a complete trial, whose value is its mean score. The parameters are
        those of `table`, with text for values that Optuna cannot store.

        Args:
            storage: A database URL such as `"sqlite:///search.db"`, or an Optuna storage. By default it is memory.
            study_name: The name of the study, which must not exist in `storage`.
            stopped: The state of a candidate that was stopped early, whose value is its last score. Optuna's
                importances and most of its plots ignore `"pruned"` trials. With `"complete"` they use them, but the
                study's best trial may then be one that was lucky on a single fold.

        Example:
            >>> from lightning_bounds.selection import Grid, run_selection
            >>> scorer = lambda nodes: [abs(node["depth"] - 2) for node in nodes]
            >>> run_selection(Grid(depth=[1, 2, 3]), "exhaustive", scorer).to_optuna_study().best_params
            {'depth': 2}
        """
        import_optional("optuna")
        from lightning_bounds.selection._optuna_export import export_study

        checks.validate_choice("stopped", stopped, ["pruned", "complete"])
        return export_study(self, storage, study_name, completes_stopped=stopped == "complete")

    def to_dict(self) -> dict[str, Any]:
        """Return the result as a JSON-serializable dict. A candidate that is not plain data is stored as text."""
        baseline_rows = [
            row for row, candidate in enumerate(self.nodes) if isinstance(candidate, BaselineNode)
        ]
        return storage.add_header(
            *_FORMAT,
            {
                **{name: getattr(self, name) for name in _PLAIN_FIELDS},
                # Many readers of JSON round large integers.
                "space_size": "inf" if self.space_size == math.inf else hex(int(self.space_size)),
                "loss_range": self.loss_range and list(self.loss_range),
                "column_names": encode_candidate(self.column_names),
                "nodes": [encode_candidate(candidate) for candidate in self.nodes],
                **({"given_row": baseline_rows[0]} if baseline_rows else {}),
                "labels": [self.label(row) for row in range(len(self.nodes))],
                "complexities": self.complexities.tolist(),
                "fold_risks": np.where(np.isnan(self.fold_risks), np.array(None), self.fold_risks).tolist(),
                "variable_wins": encode_candidate(list(self.variable_wins.items())),
                "errors": [
                    [encode_candidate(candidate), fold, message] for candidate, fold, message in self.errors
                ],
                # The risk is stored as text, since it may be inf.
                "stopped": [[row, stop.trained, repr(stop.risk)] for row, stop in self.stopped.items()],
            },
        )

    @classmethod
    @storage.translate_errors()
    def from_dict(cls, document: dict[str, Any]) -> "SelectionResult":
        """Validate `document`, which `to_dict` returned, and build the result from it."""
        stored = storage.strip_header(*_FORMAT, document)
        if document["version"] == 1:
            stored.setdefault("mode", "min")
            stored.update(variable_wins=[], stopped=[])
        if document["version"] < 3:
            stored["warnings"] = []
        result_schema.validate_result(stored)
        candidates = [decode_candidate(candidate) for candidate in stored["nodes"]]
        if (row := stored.get("given_row")) is not None:
            candidates[row] = BaselineNode(candidates[row])
        return cls(
            **{name: stored[name] for name in _PLAIN_FIELDS},
            space_size=math.inf if stored["space_size"] == "inf" else int(stored["space_size"], 16),
            loss_range=stored["loss_range"] and tuple(stored["loss_range"]),
            column_names=decode_candidate(stored["column_names"]),
            nodes=candidates,
            labels=stored["labels"],
            complexities=np.array(stored["complexities"]),
            fold_risks=np.array(stored["fold_risks"], dtype=np.float64),
            variable_wins=dict(decode_candidate(stored["variable_wins"])),
            errors=[
                JobError(decode_candidate(candidate), fold, message)
                for candidate, fold, message in stored["errors"]
            ],
            stopped={row: Stop(trained, float(risk)) for row, trained, risk in stored["stopped"]},
        )

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the result as JSON text, and write it to `path` if that is given."""
        return storage.dump_json(self.to_dict(), path)

    @classmethod
    def from_json(cls, source: str | os.PathLike[str]) -> "SelectionResult":
        """Read a result from `source`, which is JSON text, a file path or an fsspec URL.

        Raises:
            ValueError: If the content is truncated, has an invalid value or was written by a later release.
        """
        return storage.load_json(source, cls.from_dict)

    def _get_training_progress(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each candidate's amount of training in folds, and its mean risk, or its last risk if pruned."""
        trained, risks = np.isfinite(self.fold_risks).sum(axis=1, dtype=float), self.fold_risks.mean(axis=1)
        for row, stop in self.stopped.items():
            trained[row], risks[row] = stop
        return trained, risks

    def _build_columns(self, rows: np.ndarray) -> dict[str, Any]:
        """Return the columns of `table`, except `names` and the parameters, for the indices `rows` of `nodes`."""
        fold_risks, progress = MODE_SIGNS[self.mode] * self.fold_risks[rows], {}
        if self.stopped:
            trained, risks = self._get_training_progress()
            progress = {
                "folds_trained": trained[rows],
                f"last_{self.measure}": MODE_SIGNS[self.mode] * risks[rows],
            }
        return {
            "node": [self.nodes[row] for row in rows],
            "complexity": self.complexities[rows],
            self.measure: fold_risks.mean(axis=1),
            "std_error": compute_standard_errors(fold_risks),
            **progress,
            **{f"fold_{fold}": column for fold, column in enumerate(fold_risks.T)},
        }
