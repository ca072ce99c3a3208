"""What is read from a running step, and the rules that tell trouble from it.

`vitals` are read at every step, and `magnitudes` at each sample. `growth` has the rules for a spike
and for drift, and `growth_origin` says where either began.
"""
