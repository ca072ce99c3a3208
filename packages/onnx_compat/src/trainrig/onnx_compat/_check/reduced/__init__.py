"""Checks a file of reduced precision, whose results are close to the model's and not equal.

checker      chooses the inputs, and fills in the report
agreement    measures how close whole outputs are, and `columns` each of their columns
streams      runs a stateful model for long enough that errors build up
fingerprint  tells whether the file was exported from these very weights
batchmates   finds out whether one extreme row spoils the others of its batch

A **loss** is how far a file is from the model, as a share of what is allowed, so up to 1 passes.
"""
