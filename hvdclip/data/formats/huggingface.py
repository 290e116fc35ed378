"""A folder that Hugging Face's `datasets` wrote with `save_to_disk`."""

from __future__ import annotations

import re

from hvdclip.data.formats.base import Listing
from hvdclip.data.formats.tables.format import TableFormat
from hvdclip.errors import UserError

# The other Arrow files there are caches of `map` and `filter`.
_DATA = re.compile(r"data-\d+-of-(\d+)\.arrow|dataset\.arrow")


class HuggingFaceFormat(TableFormat):
    name, noun = "huggingface", "Arrow file"
    also_under = ("csv",)

    def pick(self, listing: Listing) -> list[str]:
        found = [x for x in map(_DATA.fullmatch, listing.files) if x]
        if "state.json" not in listing.files or not found:
            return []
        if "indices.arrow" in listing.files:
            raise UserError(
                "this dataset was saved with a selection of its rows in indices.arrow. Load it, "
                "and save it again with a current version of `datasets`."
            )
        if any(int(x[1] or 1) != len(found) for x in found):
            raise UserError(
                f"there are {len(found)} Arrow file(s) beside {found[0][0]}, which is not the "
                "number in their names. Save the dataset again, into an empty folder."
            )
        return [x[0] for x in found]
