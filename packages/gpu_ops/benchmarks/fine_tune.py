"""A short fine-tune of a pretrained model, with and without `enable()`, for several dropout seeds.

MiniLM learns which chapter of Python's built-in help a paragraph is from. Every run has the same
initial weights and batches, so the runs differ only in their masks. A run without dropout shows how
far off a curve would be if nothing were dropped. The first use downloads 90 MB of weights.
"""

import contextlib
import copy
import statistics
import sys
from pydoc_data.topics import topics

import torch
import transformers

from benchlib import print_setup, print_table
from trainrig.gpu_ops.torch import enable

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CHAPTERS = ["compound", "debugger", "formatstrings", "string-methods"]
SEEDS = 5
STEPS = 40
STEPS_PER_ROW = 8
BATCH_SIZE = 8


def make_batches():
    examples = [
        (paragraph, label)
        for label, chapter in enumerate(CHAPTERS)
        for paragraph in topics[chapter].split("\n\n")
        if len(paragraph.split()) >= 8
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    batches = []
    for picks in torch.randint(len(examples), (STEPS, BATCH_SIZE)):
        texts, labels = zip(*(examples[pick] for pick in picks), strict=True)
        batch = tokenizer(
            list(texts), padding=True, truncation=True, max_length=32, return_tensors="pt"
        )
        batches.append({**batch, "labels": torch.tensor(labels)})
    return batches


def loss_curve(pretrained, batches, *, seed, dropout=True):
    """Return the mean loss of each run of STEPS_PER_ROW steps."""
    model = copy.deepcopy(pretrained).train(dropout)
    # The table of words is half the weights, and training it would double the time.
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    torch.manual_seed(seed)
    losses = []
    for batch in batches:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses).view(-1, STEPS_PER_ROW).mean(dim=1).tolist()


def main():
    print_setup(f"The training loss of {MODEL}", "torch", "transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    batches = make_batches()
    pretrained = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(CHAPTERS)
    )

    curves = {}
    for name, switch in (("torch", contextlib.nullcontext), ("ours", enable)):
        with switch() as handle:
            curves[name] = [loss_curve(pretrained, batches, seed=seed) for seed in range(SEEDS)]
    undropped = loss_curve(pretrained, batches, seed=0, dropout=False)

    rows, all_within = [], True
    for row in range(STEPS // STEPS_PER_ROW):
        theirs, ours = ([curve[row] for curve in curves[name]] for name in ("torch", "ours"))
        difference = statistics.mean(ours) - statistics.mean(theirs)
        spread = max(theirs) - min(theirs)
        verdict = "within" if abs(difference) <= spread else "OVER"
        all_within &= verdict == "within"
        rows.append(
            [
                f"{row * STEPS_PER_ROW + 1}-{(row + 1) * STEPS_PER_ROW}",
                *(f"{statistics.mean(v):.3f} ({min(v):.3f}-{max(v):.3f})" for v in (theirs, ours)),
                f"{difference:+.3f}, {verdict} {spread:.3f}",
                f"{undropped[row]:.3f}",
            ]
        )
    header = ["steps", "torch", "enable()", "difference, and torch's spread", "no dropout"]
    print_table(header, rows)
    print(handle)
    return 0 if all_within else 1


if __name__ == "__main__":
    sys.exit(main())
