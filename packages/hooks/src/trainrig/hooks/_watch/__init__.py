"""`watch`: notice NaN and Inf during training, cheaply enough to stay on.

`watcher` puts a hook on each module (`module_hooks`). In eager code the hook calls the
`step_tracker`, which has the `event_log` reduce each output and gradient to its least and greatest
value. Nothing is read back from the device. Compiled code cannot append to a log, so there the hook
traces the reductions into the graph (`compiled`), and the log collects their report later. At
`check()`, `verdict` reads the first bad events, and works out which module to name.

Terms:

- A *step* is one call of the model, with the backward pass that follows.
- An *event* is one tensor seen in one *role* for one module: as its output, as the gradient of its
  output or input, or as the gradient of a weight. It is *bad* if the tensor held NaN or Inf.
- A *code* packs an event's module and role into an integer, and a *tick* is its time (`codes`).
- A tensor's *producer* is a module that returned it, and a *consumer* is one that took it in.
- A *compiled report* holds the codes of the first bad events inside compiled graphs.
"""

# Release 0.1.0 had a module of this folder's name, and its pickles look here.
from .watcher import Watch, watch

__all__ = ["Watch", "watch"]
