"""The files that a Recorder streams to.

After each execution, the recorder hands its `step.Step`s to one *writer* for each path that it was
given. `writers` has their contract, and the two that take scalars: CSV and TensorBoard. `shards`
writes everything to numbered `.npz` files, and reads them back. `table` reads them as Arrow.

Files are added to and never replaced. Where several processes train together, all but the first
pass a *worker* name, and so write to files of their own.
"""
