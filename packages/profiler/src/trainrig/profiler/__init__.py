"""XLA tracing that says why a step is slow."""
