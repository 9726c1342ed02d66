"""What a check found, and the report of all ranks' findings."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

OK, WARN, FAIL = "ok", "warn", "fail"
WRONG_ROWS = "Do not serve on these GPUs. Test the link with nccl-tests, and report it with this output"
WIDTH, INDENT = 110, 19


class Finding(NamedTuple):
    check: str
    status: str
    detail: str
    remedy: str = ""


def spans(ranks: Iterable[int]) -> str:
    """Such as "rank 4", or "ranks 0-3, 6"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' if len(ordered) > 1 else ''} {listed}"


class Report:
    """A finding that several ranks share stands once."""

    def __init__(self, by_rank: Mapping[int, list[Finding]], ranks: int) -> None:
        self._ranks = ranks
        self._holders: dict[Finding, list[int]] = {}
        for rank, findings in by_rank.items():
            for finding in findings:
                self._holders.setdefault(finding, []).append(rank)
        checks = [finding.check for finding in self._holders]
        self._findings = sorted(self._holders, key=lambda finding: checks.index(finding.check))
        self.failures = list(dict.fromkeys(each.check for each in self._findings if each.status == FAIL))

    def as_json(self) -> str:
        findings = [{**each._asdict(), "ranks": self._holders[each]} for each in self._findings]
        return json.dumps({"ok": not self.failures, "ranks": self._ranks, "findings": findings}, indent=2)

    def as_text(self) -> str:
        lines = []
        for finding in self._findings:
            holders = self._holders[finding]
            where = "" if len(holders) == self._ranks else f"On {spans(holders)}: "
            status = finding.status.upper() if finding.status == FAIL else finding.status
            lines.append(_wrap(f"{status:6}{finding.check}", where + finding.detail))
            if finding.remedy:
                lines.append(_wrap("", f"-> {finding.remedy}"))
        return "\n".join(
            [*lines, f"Failed: {', '.join(self.failures)}." if self.failures else "Nothing failed."]
        )


def _wrap(head: str, text: str) -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=head.ljust(INDENT),
        subsequent_indent=" " * INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )
