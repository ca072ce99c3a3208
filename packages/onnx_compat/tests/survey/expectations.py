"""What stock Keras 3.16 with tf2onnx 1.17.0 gets wrong, and what this package refuses."""

from pathlib import Path

_ROWS = Path(__file__).with_name("stock_failures.tsv").read_text().splitlines()[1:]
STOCK_FAILURES = dict(row.split("\t") for row in _ROWS)

# Each with what its error must mention.
REFUSED = {
    "layers.HashedCrossing": "SparseCross",
    "layers.Hashing": "StringToHashBucketFast",
    "layers.TextVectorization": "StaticRegexReplace",
    "ops.pinv": "Svd",
    "ops.svd": "Svd",
}
