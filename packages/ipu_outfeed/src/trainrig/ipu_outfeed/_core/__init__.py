"""The host's side of an outfeed, which needs no framework.

One call of `enqueue` makes one *entry*. `tree` splits it into *leaves* (its arrays) and a *spec*
(how they nest). Its *sink* is where it is going: a queue, or the recorders of one quantity. A
*route* is a sink with a spec (`routes`).

An entry reaches its sink in one of two ways:

- Alone, as soon as it has concrete values (`delivery`).
- As a result of a Keras *execution*, which is one call of the compiled function and may take many
  steps. These results come in *blocks* of steps, with one *column* for each `enqueue` (`block`).

A queue's entries wait in its `buffer`, stacked in *chunks* (`entries`). They may still be on the
device then; the `backlog` decides when to fetch them. An entry's *phase* says whether training,
validation or prediction made it.

`frameworks`, `stack` and `patching` are the means by which the other folders look into a framework.
"""
