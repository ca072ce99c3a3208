"""`compare`: find the layer in which two versions of a model differ.

`run` has three stages. `pairing` matches the modules of the *reference* with those of the
*candidate*. `measuring` gives each pair two errors, and `tolerances` says how much of that rounding
explains. The last two are made of forward `passes`, which measure a `distance` at each module and
break near `ties` as the reference did. Those run eagerly, so `compiled` code is checked apart.

Terms:

- A layer's *total error* is that of its output in an ordinary run, with all that it inherited.
- To *feed* a layer is to replace its inputs, and its children's outputs, with the reference's.
- A layer's *own error* is what is left when it is fed.
- The *coarsest* dtype is the float type with the fewest digits among the outputs of both models.
"""

# Release 0.1.0 had a module of this folder's name, and its pickles look here.
from .run import compare

__all__ = ["compare"]
