"""A network that has learned the digits 0 to 4 learns 5 to 9 from a few images, beside one from scratch."""

import lessons
import torch
from torch import nn
from why_convolution import SIZE, on_canvas, scattered

from convolva import nets

NETWORK = "conv 16 5x5 same, bn, relu, maxpool 2, conv 64 5x5 same, bn, relu, gap, dense 5"
WAYS = "from scratch", "linear probe"


def new_network():
    return nets.create(NETWORK, channels=1, size=SIZE).to(memory_format=torch.channels_last)


def accuracies(pretrained, images, labels, tests, answers):
    scratch = new_network()
    lessons.train(scratch, images, labels, epochs=60, rate=0.02)
    with torch.no_grad():  # the frozen backbone runs once, and only a new last layer learns
        features, test_features = map(pretrained.eval().features, (images, tests))
    probe = nn.Linear(features.shape[1], 5)
    lessons.train(probe, features, labels, epochs=300, rate=0.5)
    return lessons.accuracy(scratch, tests, answers), lessons.accuracy(probe, test_features, answers)


def experiment(quick):
    images, labels, tests, answers = lessons.digits()
    images, tests = scattered(on_canvas(images)), scattered(on_canvas(tests))
    pretrained = new_network()
    lessons.train(pretrained, images[labels < 5], labels[labels < 5], epochs=10, rate=0.02)
    results, new = {}, answers >= 5
    for count in (1,) if quick else (1, 2, 5, 10, 25):
        draws = []
        for _ in range(5):
            order = torch.randperm(len(labels))
            few = torch.cat([order[labels[order] == digit][:count] for digit in range(5, 10)])
            draws.append(accuracies(pretrained, images[few], labels[few] - 5, tests[new], answers[new] - 5))
        results[count] = dict(zip(WAYS, torch.tensor(draws).mean(0).tolist(), strict=True))
        print(f"{count} a class:", ", ".join(f"{way} {score:.1%}" for way, score in results[count].items()))
    return results


def draw(figure, results):
    panel = figure.subplots()
    for way in WAYS:
        panel.semilogx(list(results), [100 * scores[way] for scores in results.values()], "o-", label=way)
    panel.set_xticks(list(results), map(str, results))
    panel.set(xlabel="images of each new digit", ylabel="test accuracy, %")
    panel.legend()


if __name__ == "__main__":
    lessons.main(__doc__, experiment, draw)
