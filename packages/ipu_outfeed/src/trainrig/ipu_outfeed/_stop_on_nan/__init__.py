"""`StopOnNaN`: stops `fit` at the step that goes non-finite, undoes it, and says where it began.

The `callback` asks `_keras` for a guard, which checks only the loss and the weights, and so costs
little. Once a step has been undone, `diagnosis` takes it again with a probe on every layer, and
turns what those saw into a `report`.
"""
