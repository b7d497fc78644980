"""Early stopping."""

import msgspec
import numpy as np

# In a smaller vertical model, rows with equal scores are likely to share their leaves, so partners
# refuse to score it.
FEW_TREES = 10


class Judge(msgspec.Struct, frozen=True):
    """Validation losses of the model after `first` rounds, after one more, and so on."""

    first: int
    losses: tuple[float, ...] = ()

    def after(self, n_rounds: int, loss: float | None) -> "Judge":
        is_next = loss is not None and n_rounds == self.first + len(self.losses)
        return Judge(self.first, (*self.losses, loss or 0.0)) if is_next else self

    def best(self, n_rounds: int, fewest: int = 1) -> int:
        """How many of `n_rounds` rounds to keep: `fewest` or more, if there are so many."""
        first = max(self.first, fewest)
        allowed = self.losses[first - self.first :]
        return first + int(np.argmin(allowed)) if allowed else n_rounds

    def has_stalled(self, patience: int, fewest: int = 1) -> bool:
        last = self.first + len(self.losses) - 1
        return last - self.best(last, fewest) >= patience
