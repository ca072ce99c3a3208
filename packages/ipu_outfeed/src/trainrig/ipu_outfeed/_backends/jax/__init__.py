"""Enqueuing in JAX.

While JAX traces, `enqueue` binds a *primitive*: an operation of our own that becomes one equation
in the traced program, the *jaxpr* (`private`). Compiled as it is, that equation is a host callback.
For a captured Keras step, `harvest` takes it out of the jaxpr and returns its operands instead.
`collect` does that for a function of the user's, and from inside loops too. `nesting_private` keeps
JAX from dropping or repeating the equation as it transforms the loops and branches around it.

The other folders come in through `support`, which loads these only if this JAX fits them.
"""
