"""The manual's page of benchmarks, whose tables are made from the raw results."""

import re
from pathlib import Path

from publishing import documents, patterns, searches, speed

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
TABLES = {
    table.__name__: table
    for table in (*patterns.TABLES, *searches.TABLES, *speed.TABLES, *documents.TABLES)
}


def rewritten(page):
    """The page with the table below each `<!-- name arguments -->` made anew."""

    def anew(match):
        name, *arguments = match[1].split()
        return f"<!-- {match[1]} -->\n" + TABLES[name](*arguments)

    return re.sub(r"<!-- ([\w ]+) -->\n(?:\|.*\n)*", anew, page)
