"""PyTorch hooks that are right, and that name the op behind a NaN."""
