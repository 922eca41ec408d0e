"""Plain-text descriptions of a `BoundReport`."""

import math
from collections.abc import Sequence

from lightning_bounds._metric_names import ROBUST_KEY, find_metric
from lightning_bounds.reporting._protocols import ReportData
from lightning_bounds.reporting._rounding import format_confidence, format_lower_bound, format_upper_bound
from lightning_bounds.reporting._table import format_table

_MAX_SUMMARY_LINES, _MAX_NAMED_COLUMNS = 10, 4
GROUP_WEIGHTING_NOTE = "Each group counts once, however many samples it has."


def format_summary(report: ReportData) -> str:
    """Return the guarantee, the measured values, the warnings and as many slices as fit in `_MAX_SUMMARY_LINES`."""
    measured = {
        **({} if report.score in report.metrics else {"loss": report["estimate/val_loss"]}),
        **{name: report[f"estimate/{name}"] for name in report.metrics},
    }
    lines = [
        report.guarantee,
        "Measured: "
        + ", ".join(f"{name} {value:.4g}" for name, value in measured.items())
        + (f", from {report.scored}." if report.scored else "."),
    ]
    if perturbations := report.perturbations:
        pairs = zip(perturbations["perturbation"], perturbations["risk"], strict=True)
        losses = ", ".join(f"{name} {risk:.4g}" for name, risk in pairs)
        lines.append(f"Measured loss under perturbations: {losses}. See .perturbations.")
    lines += report.cautions
    slices, confusions = report.slices, report.confusions
    footer_lines = ["See also .slices, .classes, .cells, .details() and .to_html(path)."]
    if len(report.classes) > 2:
        triples = zip(confusions["true"], confusions["predicted"], confusions["count"][:3], strict=False)
        footer_lines.insert(
            0,
            "Commonest confusions: "
            + ", ".join(
                f"{true_class} as {predicted_class} ({count:,})"
                for true_class, predicted_class, count in triples
            )
            + ".",
        )
    lines.append(format_slices_heading(report))
    for row in range(min(len(slices), max(_MAX_SUMMARY_LINES - len(lines) - len(footer_lines), 1))):
        interval = (
            f"{format_lower_bound(slices['lower'][row], 3)} to {format_upper_bound(slices['upper'][row], 3)}"
        )
        lines.append(
            f"  {slices['rule'][row]}: {slices['loss'][row]:.3g} on {slices['count'][row]:,} samples ({interval})"
        )
    return "\n".join(" ".join(line.splitlines()) for line in [*lines, *footer_lines])


def format_slices_heading(report: ReportData) -> str:
    """Return the heading of the list of slices, or a sentence that explains why there are none."""
    analysis = report.error_analysis
    if analysis.slices:
        return (
            f"Surely worse than overall, by {analysis.measure}:"
            if analysis.measure
            else "Surely worse than overall:"
        )
    if analysis.columns is None:
        return "This report holds no search for slices."
    if not analysis.columns:
        return "There are no columns to slice by. Pass columns= to learn where the model is wrong."
    columns = analysis.columns
    column_description = (
        join_with_and(columns) if len(columns) <= _MAX_NAMED_COLUMNS else f"the {len(columns)} columns"
    )
    return f"No slice by {column_description} is surely worse than the model overall."


def format_details(report: ReportData) -> str:
    """Return the sample sizes, a table of all values, the provenance, the guarantee and the warnings."""
    sizes = f"{report.val_samples:,} held-out and {report.train_samples:,} training samples"
    lines = [f"{sizes}, in {report.num_cells:,} {'cells' if report.num_cells > 1 else 'cell'}"]
    lines.append(format_table({"key": report.values, "value": report.values.values()}))
    if report.unvalidated_fraction:
        lines.append(
            f"{report.unvalidated_fraction:.1%} of the training sample is in cells with no held-out sample."
        )
    if report.scored:
        lines.append(f"The losses come from {report.scored}.")
    return "\n".join([*lines, *format_delta_allocation(report), report.guarantee, *report.cautions])


def format_delta_allocation(report: ReportData) -> list[str]:
    """Return a sentence that says how delta was divided, if it was."""
    lines = []
    if report.spending:
        reasons = [f"by {divisor:,.6g} for {reason}" for reason, divisor in report.spending.items()]
        lines.append(
            f"The {100 * report.delta:.2g}% chance of a false bound is divided {join_with_and(reasons)}."
        )
    return lines


def format_guarantee(report: ReportData) -> str:
    """Return the report's guarantee with its assumptions, or the reason why there is none."""
    if report.void:
        return f"The bounds are trivial, because {report.void}."
    probability_text = f"probability {format_confidence(report.delta)}"
    metric_statements = [
        statement
        for metric in report.metrics
        if metric != report.score and (statement := _format_metric_bound(report, metric))
    ]
    loss, units = report.loss, f"{report.val_samples:,} held-out samples"
    clipping = format_clipping(report, " ")
    loss += clipping
    if report.groups is not None:
        units = f"{report.groups:,} held-out groups"
    if report.loader_name is not None:
        units += f' of "{report.loader_name}"'
    if report.loss_range is not None:
        main_statement = f"the true mean of {loss} is at most {format_upper_bound(report.risk_bound)}"
        if report.score is not None and report.is_maximized(report.score):
            bound = format_lower_bound(report[f"{report.score}_bound"])
            main_statement = f"the true mean of {report.score}{clipping} is at least {bound}"
        suffix = (
            f" Separately, with {probability_text} {join_with_and(metric_statements)}."
            if metric_statements
            else ""
        )
    elif metric_statements:
        main_statement, suffix = (
            join_with_and(metric_statements),
            " The mean has no bound without a finite loss_range.",
        )
    else:
        return "These are estimates, with no guarantee: a bound on the mean needs a finite loss_range."
    if ROBUST_KEY in report.values:
        names = report.perturbations["perturbation"]
        inputs = "clean inputs and under " + "each of " * (len(names) > 1) + join_with_and(names)
        suffix += (
            f" Separately, with {probability_text} the true mean loss is at most "
            f"{format_upper_bound(report[ROBUST_KEY])} on {inputs}."
        )
    if report.groups is not None:
        suffix += f" {GROUP_WEIGHTING_NOTE}"
    if report.copies:
        suffix += f" {report.copies:,} of the samples are copies, and count as the worst loss."
    opening = f"For the weights {weights}, with" if (weights := describe_weights(report)) else "With"
    return (
        f"{opening} {probability_text} {main_statement}, "
        f"if the {units} are i.i.d. from the population and {report.scope}.{suffix}"
    )


def format_clipping(report: ReportData, separator: str) -> str:
    """Return `separator` and the range to which the losses are clipped, or "" if they are not clipped."""
    if not (report.clipped and report.loss_range):
        return ""
    return separator + "clipped to [{:g}, {:g}]".format(*report.loss_range)


def describe_weights(report: ReportData) -> str:
    """Return a phrase with the epoch, step and checkpoint of the evaluated weights, or "" if they are unknown."""
    epoch_text = "" if report.epoch is None else f"of epoch {report.epoch} (step {report.step})"
    return " ".join(filter(None, [epoch_text, report.checkpoint and f"in {report.checkpoint}"]))


def format_metric_name(metric: str) -> str:
    """Return the display name of `metric`, such as "AUROC" or "balanced accuracy"."""
    spec = find_metric(metric)
    return metric.replace("_", " ") if spec is None else spec.label.format(spec.percentage)


def join_with_and(parts: Sequence[str]) -> str:
    """Join `parts` as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _format_metric_bound(report: ReportData, metric: str) -> str | None:
    """Return a clause that states the bound on `metric`, or None if the bound is infinite or the metric unknown."""
    bound, spec = report[f"{metric}_bound"], find_metric(metric)
    if spec is None or math.isinf(bound):
        return None
    if spec.name == "worst_cell":
        return f"no cell's mean loss is above {format_upper_bound(bound)}"
    if spec.name == "q":
        return f"{report.loss} is at most {format_upper_bound(bound)} on {spec.percentage}% of new samples"
    subject = f"the {format_metric_name(metric)}"
    if spec.averages_classes and report.num_classes:
        subject += f" over {report.num_classes:,} classes"
    elif "masks" in spec.requirements:
        subject += " of class 1, pooled over all pixels,"
    if "fixed_cells" in spec.requirements:
        subject += " of the population, taken cell by cell,"
    if "loss_range" in spec.requirements and report.clipped:
        subject = f"{subject.rstrip(',')}, with each sample's loss clipped,"
    if spec.mode == "max":
        return f"{subject} is at least {format_lower_bound(bound)}"
    return f"{subject} is at most {format_upper_bound(bound)}"
