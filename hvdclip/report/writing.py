"""Sorts what a report is given into runs and results, and writes the page or the CSV file."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hvdclip.errors import UserError
from hvdclip.report.page import render

if TYPE_CHECKING:
    from hvdclip.evaluation.comparison import Table

log = logging.getLogger(__name__)


def write_report(paths: Sequence[Path], output: Path | None) -> Path:
    """It prints the table of the results, and returns where it has written."""
    files = list(dict.fromkeys(x for x in paths if x.is_file() or x.suffix.lower() == ".json"))
    runs = [x for x in paths if x not in files]
    output = output or (runs[0] / "report.html" if runs else files[0].with_suffix(".html"))
    is_csv = output.suffix.lower() == ".csv"
    if any(output.resolve() == x.resolve() for x in files):
        raise UserError(f"the report would replace {output}. Choose another --output.")
    if is_csv and runs:
        raise UserError(f"a CSV file compares result files, and {runs[0]} is none. Leave it out.")
    tables, content = _compare(files, output if is_csv else None) if files else ([], None)
    if content is None:
        content = render(runs, files, tables).encode(errors="replace")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(content)
    except OSError as error:
        raise UserError(
            f"cannot write {output}: {error.strerror}. Choose another --output."
        ) from None
    return output


def _compare(files: Sequence[Path], csv: Path | None) -> tuple[list[Table], bytes | None]:
    from hvdclip.evaluation import comparison  # It imports torch, which a report on runs need not.
    from hvdclip.evaluation.result_file import read_results

    if csv:
        comparison.refuse_to_replace_data(csv)
    everything = []
    for file in files:
        results, unfinished = read_results(file)
        try:
            comparison.compare(results)
        except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError):
            raise UserError(f"{file} holds a damaged result. Give it as it was written.") from None
        if unfinished:
            log.warning("%s is unfinished, and lacks %s result(s)", file, unfinished.get("missing"))
        everything += results
    tables = comparison.compare(everything)
    print(comparison.as_text(tables))
    return tables, comparison.as_csv(tables) if csv else None
