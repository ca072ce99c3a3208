"""`attach`, `edit` and `capture`: tools that hand the user each call of a module.

All three are a `calls.CallAttachment`. It holds the process in eager mode, and puts a `CallHook`
before or after each matching module. `attach` passes the value to the user's function, and for
`edit` puts the result in its place. `capture` keeps a copy.

Gradient checkpointing calls a module a second time, during the backward pass. That call is the
*recomputation*. A `CallHook` ignores it, so that observers see each call once. What must happen in
it again, such as an edit, is left with the checkpoint as an *action* to *replay* (`checkpointing`).
"""
