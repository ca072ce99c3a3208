"""Running a step again as it first ran, without a trace on the run.

`start` is what is kept before each step, `replayer` runs from it, and `rows` narrows a fault down
to rows of the batch.
"""
