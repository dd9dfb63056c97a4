"""Helpers for tests of graph breaks."""

import re

import firstlight

pause = firstlight.disable(lambda: None)


def break_reasons(compiled):
    """The reason codes of the callable's graph breaks and eager calls."""
    lines = str(firstlight.explain(compiled)).splitlines()
    details = "\n".join(line for line in lines if line.startswith(" "))
    return set(re.findall(r"\[([A-Z_]+)\]", details))
