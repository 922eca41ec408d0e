"""The content of a `SelectionResult`'s HTML page, written for readers who do not know the library."""

from collections.abc import Iterator

import numpy as np

from lightning_bounds.reporting._candidate_format import format_count, format_label
from lightning_bounds.reporting._html_page import (
    Block,
    BulletList,
    CollapsibleSection,
    FigureBlock,
    Heading,
    Paragraph,
    SummaryTiles,
    TableBlock,
    WarningParagraph,
)
from lightning_bounds.reporting._protocols import SelectionData
from lightning_bounds.reporting._rounding import format_confidence, format_lower_bound, format_upper_bound

_MAX_TABLE_ROWS = 20


def build_result_blocks(
    result: SelectionData, scores: np.ndarray, standard_errors: np.ndarray
) -> Iterator[Block]:
    """Yield all blocks of the page of `result`. `scores` and `standard_errors` have one entry per candidate."""
    fold_count, measure = result.fold_risks.shape[1], "score" if result.mode == "max" else "loss"
    yield Paragraph(f"Selected: {result.label(result.chosen_rows[0])}")
    candidate_count_tile = (
        "Candidates scored",
        f"{len(result.nodes):,}",
        "sampled" if result.space_size == np.inf else f"of {format_count(result.space_size)}",
    )
    yield SummaryTiles(
        [(f"Estimated {measure}", f"{result.score:.4g}", result.loss or ""), candidate_count_tile]
    )
    candidate_noun = "finalist" if result.stopped else "candidate"
    fold_description = (
        f"on {fold_count} splits of the data, each time on rows" if fold_count > 1 else "on rows"
    )
    yield Paragraph(
        f"Each {candidate_noun} was trained and then scored {fold_description} that it had not seen. "
        "The winner's estimate is a little optimistic, since it was picked as the best of many."
        + ("" if result.exact else " The search did not prove that no other candidate has a better estimate.")
    )
    if result.interval is not None:
        yield Paragraph(
            f"With probability {format_confidence(result.delta)}, the true loss of the winner's fits on those "
            f"splits is between {format_lower_bound(result.interval[0], 3)} and "
            f"{format_upper_bound(result.interval[1], 3)}, if the rows are independent draws from one population. "
            "This says nothing of the final fit, which needs a test set."
        )
    yield from map(WarningParagraph, result.warnings)
    yield Heading("The candidates")
    yield FigureBlock(result.plot, f"The estimated {measure} of the candidates")
    shown_rows = np.array([row for row in result.ranking if row not in result.stopped][:_MAX_TABLE_ROWS])
    labels = list(map(result.label, shown_rows))
    yield TableBlock(
        {"candidate": labels, measure: scores[shown_rows], "standard error": standard_errors[shown_rows]}
    )
    if result.stopped:
        yield Paragraph(
            f"Another {len(result.stopped):,} candidates were stopped early, because they looked worse."
        )
    if errors := result.errors[:_MAX_TABLE_ROWS]:
        columns = {
            "candidate": [format_label(error.node) for error in errors],
            "why": [error.message for error in errors],
        }
        yield CollapsibleSection(f"{len(result.errors):,} fits failed", [TableBlock(columns)])
    if notes := [note for note in result.notes if note not in result.warnings]:
        yield CollapsibleSection("Notes on the search", [BulletList(notes)])
