"""Converts a report's rows to the JSON data that `table.js` renders."""

from collections.abc import Mapping
from typing import Any

from tvmbench.model.saved import Description
from tvmbench.report.overview import Overview, Row, group_by


def build_table_data(overview: Overview, descriptions: Mapping[str, Description]) -> dict[str, Any]:
    """Return the statuses, the variants, and each case's search text and rows."""
    variants = list(dict.fromkeys(row.variant for row in overview.rows))

    def serialize_row(row: Row) -> list[Any]:
        cells = zip(overview.columns, row.values, strict=True)
        texts = ["" if value is None else column.format_value(value) for column, value in cells]
        sort_keys = [float(f"{x:.6g}") if isinstance(x, int | float) else x for x in row.values]
        variant_index = variants.index(row.variant)
        return [variant_index, row.status, round(row.magnitude, 3), row.note, texts, sort_keys]

    def get_search_text(case: str) -> str:
        description = descriptions.get(case) or Description()
        return " ".join([case, description.about, *description.tags, description.listing[-400:]])

    return {
        "statuses": list(overview.statuses),
        "variants": [
            {"id": variant.id, "name": str(variant).removeprefix("cpu, "), **variant.axes}
            for variant in variants
        ],
        "cases": [
            {
                "id": case,
                "searchText": get_search_text(case),
                "rows": list(map(serialize_row, rows)),
            }
            for case, rows in group_by(overview.rows, lambda row: row.case).items()
        ],
    }
