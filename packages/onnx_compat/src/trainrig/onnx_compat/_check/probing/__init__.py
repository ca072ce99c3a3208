"""Chooses the inputs that a file is checked on.

probe     one set of inputs, with the outputs that the model gave
probes    chooses them all, and runs the model
samples   the user's samples, in batches
inputs    ordinary values, where there are no samples or beside them
extremes  values unlike the samples: large, tiny, NaN, around thresholds
axes      other sizes
tables    finds embeddings and vocabularies, whose every row `sweep` feeds
"""
