"""Record some steps of a program that does not call `record`: under `run`, or by a callback.

A *loop* is something that the program repeats, such as an optimiser's step. A *boundary* is the
moment between two of its steps. `window` is told of boundaries, chooses the loop that is most
likely the training loop, and records a *window* of its steps. `finders` watch the frameworks for
loops, with `imports` to do so once the script has imported them. `callback` is what the callbacks
for `Trainer`, Lightning and Keras share.

Nothing here loads NumPy or a framework before the window opens, since a script may set their
environment variables first.
"""
