"""How far a figure can be trusted, given that the images are a sample."""

import math
from statistics import NormalDist

CONFIDENCE = 0.95


def interval(count: int, total: int) -> tuple[float, float]:
    """Wilson's score interval for the share count / total."""
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    centre, half = count + z * z / 2, z * math.sqrt(count * (total - count) / total + z * z / 4)
    return max(0, (centre - half) / (total + z * z)), min(1, (centre + half) / (total + z * z))


def paired_p_value(only_first: int, only_second: int) -> float:
    """McNemar's exact test, two-sided, from the images that stand in one run and fall in the other."""
    n = only_first + only_second

    def log_probability(k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) - n * math.log(2)

    return min(1, 2 * math.fsum(math.exp(log_probability(k)) for k in range(min(only_first, only_second) + 1)))
