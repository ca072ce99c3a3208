"""Say where a trace's time went, and what changed between two runs.

`steps` finds the turns of the training loop, and `attribution` traces each op to its *site*: the
named scope, source line and direction that it came from. On those two:

- `summary` builds the `tables` of one run and looks for `findings`.
- `diff` takes the `measures` of each run's typical step and compares them. It allows for *noise*,
  the spread between steps, and for `drift`, a CPU that ran slower for a whole run.

A *rank* is one process of a distributed job, with a trace of its own. All of this reads only the
`EventTable`, and its results are the dictionaries that `--json` prints.
"""
