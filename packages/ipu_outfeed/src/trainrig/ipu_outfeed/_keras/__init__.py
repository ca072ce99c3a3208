"""Makes the steps of a Keras 3 model return what they enqueue, which is called *capturing* them.

Keras's terms: a *step* handles one batch. An *execution* is one call of the model's train, test or
predict function, and takes `steps_per_execution` steps. A *run* is one call of `fit`, `evaluate` or
their kin. *Kind* is the word in the names of those functions: "train", "test" or "predict".

`attach`, or a `callback` before each execution, puts a `step_function.StepFunction` in the place of
the model's function. For each execution, that

1. hooks the methods that compute the `quantities` which callbacks asked for,
2. has the back end's runner (`runners/`) take the steps and return their entries in blocks,
   undoing a step that goes non-finite if a callback asked for a `guard`, and
3. hands the blocks to the queues and callbacks.

`support` refuses the models and versions for which this cannot work, and `replicas` sums over the
devices or processes that share a batch. `parts` names a model's layers and optimizers, and
`tensors` measures weights. `metric_replay` gets a metric's value on one batch, in either of the
Keras `versions`.
"""
