"""Say where a trace's time went, and what changed between two runs.

`steps` finds the turns of the training loop, and `pacing` moves them onto the device's clock where
the host runs ahead. `host` says what the host does meanwhile. `attribution` traces each op to its
*site*: the named scope, module, source line and direction that it came from. `work` counts calls,
FLOPs and bytes, with `torch_costs`. On those:

- `summary` builds one run's `budget`, its `tables`, `framework_ops` and `memory`, looks for
  `findings`, and notes its `limits`.
- `diff` takes the `measures` of each run's typical step and compares them. It allows for *noise*,
  the spread between steps, and for `drift`, a CPU that ran slower for a whole run.

A *rank* is one process of a distributed job, with a trace of its own. All of this reads only the
`EventTable`, and its results are the dictionaries that `--json` prints.
"""
