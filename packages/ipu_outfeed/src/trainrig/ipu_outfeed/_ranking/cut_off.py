"""Decides which examples are suspect.

No fixed threshold does that. An undertrained model gives its hard examples negative margins, and
one that has memorised the wrong labels gives those positive ones. But in both, the wrong labels
form a cluster of their own below the tail of the right ones, so this looks for that cluster.
"""

import math

import numpy as np

from .._core.arrays import Array

# Scores are in logits. The search starts from the examples below the first of these. The cluster's
# centre may not rise above the second, since it must be one that the model really disagrees with.
_START, _HIGHEST_CENTRE = -1.5, -1.0
# A class gets a search of its own if this many of its examples lie below that centre, and their
# share is this many times that in the other classes.
_MIN_IN_CLASS, _CLASS_EXCESS = 10, 2.0
# A few examples with nearly the same score are not taken for a cluster narrower than this.
_NARROWEST = 0.3
# The share of the other examples, from the bottom, that counts as their tail.
_TAIL = 0.3
_ITERATIONS = 25
# A fit needs at least this many examples on each side of its start.
_MIN_EXAMPLES = 3
# A cluster of at least this many examples, and this share of all, shows that labels are wrong.
_MIN_CLUSTER, _MIN_CLUSTER_SHARE = 5, 0.005
# Any example is then suspect whose mean margin is this fraction of the cluster's, or lower.
_REACH = 0.4

# For regression: how far beyond the upper quartile of the log losses a suspect lies, in units of
# that quartile's distance from the median. Of normal errors, 2.5 flags 1 in 80,000.
_FENCE = 2.5
# The share of the losses, from the bottom, that is taken to be of right labels in any case.
_SURELY_USUAL = 0.55


def of_classes(aum: Array, lowest_margin: Array, labels: Array) -> Array:
    """Return whether each example is suspect."""
    # The mean margin of a wrong label rises as the model memorises it, whereas its lowest stays.
    scores = (aum + lowest_margin) / 2
    is_suspect = scores <= _upper_edge(scores, _START)

    # Wrong labels on hard examples trail off towards zero, further than a normal cluster does.
    if is_suspect.sum() >= max(_MIN_CLUSTER, _MIN_CLUSTER_SHARE * len(aum)):
        is_suspect |= aum < _REACH * min(0, np.median(aum[is_suspect]))

    # Where a quarter of the cats are labelled as dogs, the model learns to hedge. Their margins are
    # then only mildly negative, and stand out among the dogs but not among all the examples.
    is_low = scores < _HIGHEST_CENTRE
    for label in np.unique(labels[is_low]):
        in_class = labels == label
        low_count, size = is_low[in_class].sum(), in_class.sum()
        share_elsewhere = (is_low.sum() - low_count) / max(1, len(scores) - size)
        if low_count >= max(_MIN_IN_CLASS, _CLASS_EXCESS * share_elsewhere * size):
            is_suspect |= in_class & (scores <= _upper_edge(scores[in_class], _HIGHEST_CENTRE))
    return np.asarray(is_suspect)


def _upper_edge(all_scores: Array, start: float) -> float:
    """Fit the lowest scores with a normal cluster and an exponential tail, and see where they meet.

    With clean labels, the tail explains all the scores, and the cluster dwindles to a few or none.
    """
    above = all_scores[all_scores > start]
    if min(len(above), len(all_scores) - len(above)) < _MIN_EXAMPLES:
        return start
    top = np.quantile(above, _TAIL)
    scores = np.sort(all_scores[all_scores < top])
    depths = top - scores

    # Expectation maximisation. `wrong` is each example's probability of being in the cluster.
    wrong = (scores <= start).astype(np.float64)
    for _ in range(_ITERATIONS):
        cluster_size, tail_size = wrong.sum(), (1 - wrong).sum()
        if tail_size < 1:  # nothing lies between the cluster and the bulk
            break
        if cluster_size < 0.01:
            return -np.inf
        centre = min(np.average(scores, weights=wrong), _HIGHEST_CENTRE)
        width = max(np.sqrt(np.average((scores - centre) ** 2, weights=wrong)), _NARROWEST)
        decay = np.average(depths, weights=1 - wrong)

        in_cluster = np.log(cluster_size / (width * np.sqrt(2 * np.pi)))
        in_cluster = in_cluster - ((scores - centre) / width) ** 2 / 2
        in_tail = np.log(tail_size / decay) - depths / decay
        wrong = np.exp(in_cluster - np.logaddexp(in_cluster, in_tail))
        # Far enough down, an exponential always outlasts a normal. But lower is never less suspect.
        past_centre = np.searchsorted(scores, centre)
        if past_centre < len(scores):
            wrong[:past_centre] = np.maximum(wrong[:past_centre], wrong[past_centre])
    return float(scores[wrong > 0.5].max(initial=-np.inf))


def of_losses(losses: Array) -> Array:
    """Return whether each mean loss is an outlier."""
    logs = _logarithms(losses)
    return np.asarray(logs > _fence(logs))


def count_apart(losses: Array) -> int:
    """Count the losses above a gap, even if they are so many that `of_losses` takes them as usual.

    This fences the lower losses, takes in all below that fence, and repeats until no more come.
    """
    logs = np.sort(_logarithms(losses))
    count = math.ceil(_SURELY_USUAL * len(logs))
    while (within := int(np.searchsorted(logs, _fence(logs[:count]), side="right"))) > count:
        count = within
    return len(logs) - count


def _logarithms(losses: Array) -> Array:
    """On this scale, the answer is the same for squared and for absolute errors."""
    if losses.min() < 0:  # such a loss, as a log likelihood is, has that scale already
        return losses
    return np.asarray(np.log(np.maximum(losses, np.finfo(np.float32).tiny)))


def _fence(logs: Array) -> float:
    median, upper_quartile = np.quantile(logs, [0.5, 0.75])
    return float(upper_quartile + _FENCE * (upper_quartile - median))
