"""`watch`: notice NaN and Inf during training, cheaply enough to stay on.

`watcher` has `module_hooks` put a hook on each module. In eager code the hook calls the
`step_tracker`, which has the `event_log` reduce each output and gradient (`gradient_hooks`) to its
least and greatest value. Between steps it does the same with the `model_state`. The results reach
the host in bulk, where the `history` keeps the few bad `events` that matter. At `check()`,
`verdict` works out which module each fault began in, and `alarm` raises for one of them.

Two kinds of code run with no Python, and so cannot append to a log. Their reductions write to cells
on the device, which the log collects later: `compiled` code, in `codes`, and `cuda_graphs`.

Terms:

- A *call* is one forward pass of the model. A *step* is the calls up to a backward pass that gives
  a weight its gradient, with that pass and the update that follows.
- A *subject* is a tensor's place: a module, and a *role* such as its output or one of its weights.
- An *event* is a subject that held NaN or Inf, at a *moment*, such as one backward pass.
- A tensor's *producer* is a module that returned it, and a *consumer* is one that took it in.
- A *fault* is a first event, with those that help to explain it.
"""

# Release 0.1.0 had a module of this folder's name, and its pickles look here.
from .watcher import Watch, watch

__all__ = ["Watch", "watch"]
