"""The memory of L-BFGS, which corrects an approximate inverse Hessian by recent changes of the gradient.

It follows Liu and Nocedal, "On the Limited Memory BFGS Method for Large Scale Optimization" (1989).
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from fastlogreg.objective.vectors import inner

MOST_PAIRS = 16


class LbfgsMemory:
    def __init__(
        self, inner: Callable[[np.ndarray, np.ndarray], float] = inner, most_pairs: int = MOST_PAIRS
    ) -> None:
        self.inner = inner
        self.pairs: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=most_pairs)
        self.curvatures: deque[float] = deque(maxlen=most_pairs)  # the inner product of each pair

    def add(self, move: np.ndarray, gradient_change: np.ndarray) -> bool:
        """Remember a move and its change of gradient, and return True, if it shows positive curvature."""
        curvature = self.inner(move, gradient_change)
        if not curvature > 0:
            return False
        self.pairs.append((move, gradient_change))
        self.curvatures.append(curvature)
        return True

    def step(self, gradient: np.ndarray, solve: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the quasi-Newton step by the two-loop recursion. `solve` applies the initial inverse."""
        step = -gradient
        lengths = []
        history = list(zip(self.pairs, self.curvatures, strict=True))
        for (move, change), curvature in reversed(history):
            lengths.append(self.inner(move, step) / curvature)
            step -= lengths[-1] * change
        step = solve(step)
        for (move, change), curvature in history:
            step += (lengths.pop() - self.inner(change, step) / curvature) * move
        return step
