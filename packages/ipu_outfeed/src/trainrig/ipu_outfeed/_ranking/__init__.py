"""`ExampleRanking`: finds mislabelled examples from how the model treats them during one `fit`.

A *visit* is one example in one training step. The `callback` gets a few numbers for each visit from
`_keras.quantities.margins`, and the `ledger` adds them up by example. `cut_off` decides which
examples are suspect, and `data_map` draws them all.
"""
