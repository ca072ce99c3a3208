"""Enqueuing in torch.

Eager torch needs nothing special: `dispatch` delivers a copy of each tensor. In code that
`torch.compile` traces, `enqueue` becomes a custom operator that does the same when it runs. Both
first ask `private` whether activation checkpointing is only repeating a forward pass.
"""
