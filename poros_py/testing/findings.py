"""How a converter fared on each case that it was tried on."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

Verdict = Literal["converts", "declines", "is wrong", "crashes", "is not tried"]
FAULTS: tuple[Verdict, ...] = ("is wrong", "crashes")


@dataclass(frozen=True)
class Finding:
    op: str
    group: str
    name: str
    arguments: str
    verdict: Verdict
    detail: str = ""
    """The difference, the error, or the reason."""


@dataclass(frozen=True)
class Findings:
    """What `check_converter` returns. It prints as a list by group."""

    converter: str
    defined_at: str
    cases: list[Finding]

    def headline(self) -> str:
        counts = Counter(each.verdict for each in self.cases)
        parts = [f"converts {counts['converts']} of {len(self.cases)} cases"]
        phrases: dict[Verdict, str] = {
            "declines": "declines",
            "is wrong": "is wrong on",
            "crashes": "crashes on",
            "is not tried": "is not tried on",
        }
        parts += [f"{phrase} {counts[key]}" for key, phrase in phrases.items() if counts[key]]
        return f"{self.converter} ({self.defined_at}) {', '.join(parts)}"

    def __str__(self) -> str:
        lines = [self.headline()]
        for op, of_op in groupby(self.cases, lambda each: each.op):
            lines.append(op)
            for group, cases in groupby(of_op, lambda each: each.group):
                lines += _rows(group, list(cases))
        return "\n".join(lines)


def _rows(group: str, cases: list[Finding]) -> list[str]:
    """Cases that fared alike share a row."""
    names: dict[tuple[str, str], list[str]] = {}
    for each in sorted(cases, key=lambda each: each.verdict != "converts"):
        names.setdefault((each.verdict, each.detail), []).append(each.name)
    rows: list[str] = []
    for (verdict, detail), alike in names.items():
        shown = verdict.upper() if verdict in FAULTS else verdict
        text = "; ".join(alike) + (f": {detail}" if detail else "")
        rows.append(f"  {'' if rows else group:<16}{shown:<14}{text}")
    return rows
