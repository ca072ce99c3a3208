"""The *quantities* that a callback can ask of a step, and the hooks that take them from it.

Each hook wraps a method that a step calls anyway, so a custom `train_step` is recorded too. `hooks`
puts together those that a `names.Request` needs:

- `losses`: `compute_loss` and its arguments, and each output's loss. `margins` reduces an output to
  the few numbers per example that a ranking needs.
- `optimizers`: gradients, weights, updates and the learning rate.
- `metrics`: any metric or tracker, on this step's batch alone.

A hook is in two parts. The outer one calls the user's code, which TensorFlow's AutoGraph must be
free to convert. The inner one sends the values, and is kept from AutoGraph. On the host, `reading`
turns what they sent into one value for each step.
"""
