"""Holds a server's greedy answers to those of another."""

from statistics import median

from ll_ep.tools.compare.agreement import TIE, Agreement

ROUNDING = 0.02  # The most that equal tokens' log-probabilities differ, at the median.


def assert_agree(answers, expected):
    agreements = [Agreement.of(*both) for both in zip(answers, expected, strict=True)]
    differences = [difference for each in agreements for difference in each.differences]
    margins = [each.margin for each in agreements if each.margin is not None]
    assert all(each.holds(TIE) for each in agreements), f"parted by {margins}"
    print(
        f"{len(differences)} equal tokens, median {median(differences):.4f}, most {max(differences):.4f}",
        margins,
    )
    assert median(differences) < ROUNDING
