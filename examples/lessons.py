"""What the course's experiments share: the digits, a training loop and a command line."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn


def digits():
    """scikit-learn's 8x8 handwritten digits, from 0 to 1: training images and labels, then test ones."""
    data = load_digits()
    images, labels = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16, torch.tensor(data.target)
    test = torch.arange(len(labels)) % 4 == 0
    return images[~test], labels[~test], images[test], labels[test]


def train(network, images, labels, epochs, rate=0.01):
    """Adam with a rate that rises and falls once. Returns the mean loss of each epoch."""
    batches = max(len(labels) // 64, 1)
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=epochs * batches)
    network.train()
    losses = []
    for _ in range(epochs):
        total = 0.0
        for batch in torch.randperm(len(labels)).tensor_split(batches):
            loss = nn.functional.cross_entropy(network(images[batch]), labels[batch])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            total += loss.item()
        losses.append(total / batches)
    return losses


@torch.no_grad()
def accuracy(network, images, labels):
    return (network.eval()(images).argmax(1) == labels).float().mean().item()


def main(description, experiment, draw, arguments=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a smaller experiment with the same outcome")
    parser.add_argument("--picture", type=Path, help="where to save the figure")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    results = experiment(options.quick)
    if options.picture:
        figure = Figure(figsize=(9, 3), dpi=100, layout="constrained")
        draw(figure, results)
        figure.savefig(options.picture)
    return results
