"""`find_nan`: run one step op by op, and name the op at the root of a NaN or Inf.

`run` intercepts each op of the step (`ops`) and shows it to three parties.

The `tracker` keeps an origin for every bad element in memory (`origins`, `elements`, `storages`).
When an op reads bad elements and writes some, `blame` finds out which came from which, by running
the op again on repaired inputs. `sources` explains those that no op made, `absorbed_inf` follows an
Inf that has turned finite, and `masks` recognises attention masks. `locations` and `phases` say
where each op ran, and `cures` what may help.

`harm` decides whether a bad value reached anything that counts, perhaps by way of `decisions`. If
so, its origin becomes the `finding`, and tracking ends.

`training_state` puts back what the step writes, from `snapshots`.

Terms:

- A *bad* value is NaN, Inf or -Inf. Those are its three *kinds*.
- An *origin* is an op that made bad values, or changed their kind, as from Inf to NaN. Its *parent*
  is the origin of the values that it changed. Its *chain* runs through its parents to the *root*.
- A *mask* is a -Inf that the code wrote on purpose, for a softmax to turn into 0.
- *Harm* is a bad value in the loss, a gradient, the state of the model or of an optimizer, a
  decision or the step's result.
"""

# Release 0.1.0 had a module of this folder's name, and its pickles look here.
from .run import find_nan

__all__ = ["find_nan"]
