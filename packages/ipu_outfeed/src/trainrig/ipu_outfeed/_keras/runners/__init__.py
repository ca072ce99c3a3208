"""One runner for each of Keras's back ends. It takes an execution and returns its entries too.

- `tensorflow`: each step returns one packed record, which a queue on the CPU takes outside XLA.
- `jax`: each step returns its entries as arrays, which the scan over the steps stacks.
- `torch`: the loop over the steps is Python, so each step's entries are collected as it runs.

`base` has their contract. Each of the others imports its framework, so only one is ever loaded.
"""
