"""Where a step goes, and what it would take without each part.

`causes` gives every microsecond of a device's steps to one cause, with `waiting` to tell a
collective's transfer from its wait for the last rank. `replay` runs the steps again without a
cause, to find the gain. `rows` puts the devices of a job together, as the JSON has them.

Here a *rank* is one device that does a share of the work, so a trace may hold several.
docs/reference/profiler-summary.md states the rules for users.
"""
