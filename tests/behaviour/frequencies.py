"""Tells fair draws from biased ones."""

from collections import Counter


def assert_frequencies(draws, probabilities):
    """By Pearson's test, five deviations wide. A list of outcomes stands for equal chances."""
    if not isinstance(probabilities, dict):
        probabilities = dict.fromkeys(probabilities, 1 / len(probabilities))
    counts, freedom = Counter(draws), len(probabilities) - 1
    assert set(counts) <= set(probabilities)
    statistic = sum((counts[each] - len(draws) * p) ** 2 / (len(draws) * p) for each, p in probabilities.items())
    assert statistic <= freedom + 5 * (2 * freedom) ** 0.5
