"""Faults in the optimizer's step.

`guard` keeps copies to go back to, `ruin` tells whether an update did harm, and `supervisor` runs
both from the optimizer's hooks.
"""
