"""Train on handwritten digits until the loss goes NaN, then replay the stored step and mend it."""

import argparse
import functools
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

from trainrig.hooks import FlightRecorder, NonFiniteError, load_incident

EPOCHS = 30
TRAINING_IMAGES = 1500


def naive_loss(logits, labels):
    """The bug: once the model is very sure of a digit, another's probability rounds to 0."""
    log_probabilities = logits.softmax(1).log()
    return -(nn.functional.one_hot(labels, 10) * log_probabilities).sum(1).mean()


def build():
    model = nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    return model, torch.optim.Adam(model.parameters(), 1e-2)


def forward_backward(model, loss_function, batch):
    images, labels = batch
    loss = loss_function(model(images), labels)
    loss.backward()
    return loss


def train(recorder, optimizer, step, batches):
    for batch in batches:
        recorder.run(step, batch)
        optimizer.step()
        optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the incident")
    folder = parser.parse_args().out / "hooks-incidents"

    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float()
    batches = []
    for _ in range(EPOCHS):
        for rows in torch.randperm(TRAINING_IMAGES).split(50):
            batches.append((images[rows], labels[rows]))

    print("Training on the digits, with a loss that takes the log of a softmax.\n")
    model, optimizer = build()
    try:
        with FlightRecorder(model, optimizer, folder) as recorder:
            step = functools.partial(forward_backward, model, naive_loss)
            train(recorder, optimizer, step, batches)
    except NonFiniteError as error:
        print(error, end="\n\n")
        path = error.incident.path
    else:
        sys.exit("The loss stayed finite on this machine, so there is nothing to replay.")

    # From here on, all that is left of the first run is its file.
    model, optimizer = build()
    incident = load_incident(path)
    naive = functools.partial(forward_backward, model, naive_loss)
    mended = functools.partial(forward_backward, model, nn.functional.cross_entropy)
    finding = incident.replay(model, naive)
    print(f"Replayed from the file on a new model: {finding.chain[0].value} from {finding.op}.")
    print(
        f"Replayed with cross_entropy as the loss: {incident.replay(model, mended) or 'healthy'}."
    )

    incident.restore(model, optimizer)
    with FlightRecorder(model, optimizer, folder=None) as recorder:
        recorder.step = incident.step
        train(recorder, optimizer, mended, batches[incident.step :])
    right = model(images[TRAINING_IMAGES:]).argmax(1) == labels[TRAINING_IMAGES:]
    print(
        f"Resumed from step {incident.step} to step {recorder.step}: "
        f"{right.sum()} of {len(right)} held-out digits are right."
    )


if __name__ == "__main__":
    main()
