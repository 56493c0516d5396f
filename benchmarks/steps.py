"""A whole training step (forward, backward, SGD with momentum) through `accelerate`, beside PyTorch.

python benchmarks/steps.py [NAME:BATCH...]

Plain PyTorch runs in a process of its own, because it must not have the tuned allocator.
"""

import argparse
import copy
import json
import os
import subprocess
import sys

import torch
from processes import TUNED_MALLOC
from side_by_side import geometric_mean, heading, race, row
from subjects import define, noise

import convolva

NETWORKS = "resnet18:32", "vgg16:8", "resnet50:16", "mobilenet_v2:32", "lenet:128"
CONTENDERS = "PyTorch plain", "PyTorch float32", "PyTorch bfloat16", "float32", "fast"


def stepper(network, x, contender):
    if contender in ("PyTorch float32", "PyTorch bfloat16"):
        network, x = network.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    elif contender in ("float32", "fast"):
        network = convolva.accelerate(network, contender)
    optimiser, labels = torch.optim.SGD(network.parameters(), lr=1e-3, momentum=0.9), torch.arange(len(x)) % 10

    def step():
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=contender == "PyTorch bfloat16"):
            logits = network(x)  # of each image, or of each of its pixels
            loss = torch.nn.functional.cross_entropy(logits, labels.expand(*logits.shape[2:], -1).movedim(-1, 0))
        loss.backward()
        optimiser.step()

    return step


def measure(subjects, contenders, rounds):
    for name, _, batch in (subject.rpartition(":") for subject in subjects):
        network, x = define(name), noise(name, int(batch))
        yield race({who: stepper(copy.deepcopy(network), x, who) for who in contenders}, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return print(json.dumps(list(measure(options.networks, options.contenders, options.rounds))))

    times = [{} for _ in options.networks]
    for environment in ({}, TUNED_MALLOC):
        if group := [who for who in options.contenders if (who == "PyTorch plain") != bool(environment)]:
            command = [sys.executable, *sys.argv, "--child", "--contenders", *group]
            output = subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE).stdout
            times = [known | new for known, new in zip(times, json.loads(output), strict=True)]
    heading("Network:batch", *options.contenders)
    for subject, ms in zip(options.networks, times, strict=True):
        row(subject, *(f"{ms[who]:.{2 if ms[who] < 100 else 0}f} ms" for who in options.contenders))
    large = [ms for subject, ms in zip(options.networks, times, strict=True) if not subject.startswith("lenet")]
    for ours, theirs in (("float32", "PyTorch float32"), ("fast", "PyTorch bfloat16")):
        if large and {ours, theirs} <= set(options.contenders):
            geometric_mean(f"{ours} against {theirs}, without LeNet", [ms[theirs] / ms[ours] for ms in large])


if __name__ == "__main__":
    main()
