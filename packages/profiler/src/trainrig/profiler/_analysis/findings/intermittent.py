"""Tell a cause that comes every few steps from one pause of the machine."""

from ..._model.columns import Array

# It must come this often, and cost this share of the loop even without its worst time.
LEAST_TIMES = 3
LEAST_SHARE = 0.1


def recurs(losses: Array, loop_us: float, *, share: float = LEAST_SHARE) -> bool:
    """Whether some losses of time, one for each time that the cause came, make it a habit.

    >>> import numpy as np
    >>> recurs(np.array([900.0]), 1000), recurs(np.array([900.0, 1, 1]), 1000)
    (False, False)
    >>> recurs(np.array([60.0, 70, 80]), 1000)
    True
    """
    if len(losses) < LEAST_TIMES:
        return False
    worst = losses.max()
    return bool(losses.sum() - worst >= share * (loop_us - worst))
