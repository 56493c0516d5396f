"""`convolva label`, answered by a script that knows the classes. DATA has `clothing`, `tiles` and `tiles-groups.csv`.

python benchmarks/labelling.py DATA curves             accuracy by the number of labels, the effort, and the estimate
python benchmarks/labelling.py DATA train [SEED ...]   the same labels, through `train` and `eval`
python benchmarks/labelling.py DATA review             wrong labels that are planted
python benchmarks/labelling.py DATA speed              20,000 images, through a server in a process of its own
"""

import csv
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
from processes import CONVOLVA
from sklearn.linear_model import LogisticRegression

import convolva
from convolva.label.actions import Assign, Confirm
from convolva.label.features import BACKBONES, Extractor
from convolva.label.journal import Grid, Journal, State
from convolva.label.labeller import Labeller
from convolva.label.pile import Pile
from convolva.label.sheet import Sheet
from convolva.label.suggester import GRID, Suggester
from convolva.training.linear_probe import USUAL_PRIOR

COLUMNS = 6  # of the grid, on a desktop
SEEDS, MOST_LABELS, BUDGETS = 20, 240, (96, 108, 120, 144)
MANY = 20_000


def clothing(data):
    """The class of each image, to label and to score."""
    return [
        {file: file.parent.name for file in sorted(data.glob(f"clothing/{part}/*/*"))} for part in ("train", "test")
    ]


def tiles(data):
    with (data / "tiles-groups.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [
        {data / row["image"]: row["label"] for row in rows if (row["split"] == "train") == is_train}
        for is_train in (True, False)
    ]


class Flat:
    """Labelled images in one folder, under names that tell nothing."""

    def __init__(self, name, classes):
        self.home = Path(tempfile.gettempdir(), "convolva-labelling", name)  # it stays, and so the features are cached
        self.truth = {f"images/{index:04}.jpg": label for index, label in enumerate(classes.values())}
        if not (self.home / "images").exists():
            (self.home / "images").mkdir(parents=True)
            for file, image in zip(classes, self.truth, strict=True):
                shutil.copy(file, self.home / image)
        self.pile = Pile.of(self.home / "images", self.home.resolve())
        *_, self.embedding = Extractor(self.pile, [convolva.load(BACKBONES[-1])], set)

    def labeller(self, seed, labels=()):
        state = State(dict(labels), tuple(sorted(set(self.truth.values()))), grid=Grid.first(labels))
        (self.home / "labels.csv").unlink(missing_ok=True)
        journal = Journal(Sheet(self.home / "labels.csv", self.pile), state)
        return Labeller(self.pile, journal, self.embedding, seed), journal

    def answered(self, seed):
        """After each grid: the state, the page, and what the script has pressed so far."""
        (labeller, journal), effort = self.labeller(seed), Counter()
        while labeller.view.tiles:
            cursor = 0
            for place, tile in enumerate(labeller.view.tiles):
                if tile.suggestion != self.truth[tile.image]:
                    labeller.act(Assign({tile.image: self.truth[tile.image]}), labeller.view.revision)
                    arrows = int(np.abs(np.subtract(divmod(place, COLUMNS), divmod(cursor, COLUMNS))).sum())
                    effort.update(keys=min(arrows, place - cursor) + 1, clicks=1 + (place != cursor), classes=1)
                    cursor = place + 1
            effort.update(keys=1, clicks=1)
            view = labeller.act(Confirm(), labeller.view.revision)
            yield journal.state, view, effort

    def at_random(self, seed):
        return np.random.default_rng(seed).permutation(list(self.truth)).tolist()


def curves(data):
    """Scored by a logistic regression on ConvNeXt's features, as `train` would fit it."""
    model, sizes = convolva.load(BACKBONES[-1]), range(GRID, MOST_LABELS + 1, GRID)
    for load in (clothing, tiles):
        pool, test = load(data)
        flat, known, unseen = Flat(load.__name__, pool), model.embed(list(pool)), model.embed(list(test))
        mean, spread = known.mean(0), known.var(0).mean() ** 0.5
        features, unseen = dict(zip(flat.truth, (known - mean) / spread, strict=True)), (unseen - mean) / spread

        def accuracy(images, flat=flat, features=features, unseen=unseen, test=test):
            fit = LogisticRegression(C=USUAL_PRIOR).fit([features[i] for i in images], [flat.truth[i] for i in images])
            return fit.score(unseen, list(test.values()))

        chosen, efforts, estimates = np.zeros((SEEDS, len(sizes))), [], []
        for seed in range(SEEDS):
            for step, (state, view, effort) in enumerate(itertools.islice(flat.answered(seed), len(sizes))):
                chosen[seed, step] = accuracy(state.labels)
                if len(state.labels) == BUDGETS[-1]:
                    efforts.append(effort.copy())
                if len(state.labels) in BUDGETS:
                    suggested, one = Suggester(flat.embedding, state).suggestions, view.estimate
                    true = np.mean([suggested[i] == flat.truth[i] for i in flat.truth.keys() - state.labels.keys()])
                    estimates.append((one.right / one.images, true, one.low, one.high))
        random = np.array([[accuracy(flat.at_random(seed)[:size]) for size in sizes] for seed in range(SEEDS)])
        print(f"{load.__name__}: mean accuracy of {SEEDS} seeds\nlabels", *(f"{size:5}" for size in sizes))
        for title, scores in (("chosen", chosen), ("random", random)):
            print(title, *(f"{score:.3f}" for score in scores.mean(0)))
        print(f"for {BUDGETS[-1]} labels:", {key: sum(one[key] for one in efforts) / SEEDS for key in efforts[0]})
        for index, budget in enumerate(BUDGETS):
            said, true, low, high = np.transpose(estimates[index :: len(BUDGETS)])
            print(f"at {budget}: {said.mean():.3f} ({low.mean():.2f} to {high.mean():.2f}), truly {true.mean():.3f};")
            print(f"  the interval is too high {sum(low > true)} times, and too low {sum(high < true)}", flush=True)


def train(data, *seeds):
    flat = Flat("clothing", clothing(data)[0])

    def accuracy():
        model = convolva.train(flat.home / "labels.csv", flat.home / "run", overwrite=True, quiet=True)
        return f"{model.evaluate(data / 'clothing' / 'test').metrics['accuracy']:.3f} ({model.config.network})"

    for seed in map(int, seeds or range(5)):
        for state, _, effort in itertools.islice(flat.answered(seed), BUDGETS[-1] // GRID):
            if len(state.labels) in BUDGETS:
                print(f"seed {seed}, {len(state.labels)} chosen: {accuracy()}", dict(effort), flush=True)
        for budget in BUDGETS:
            flat.labeller(seed, {image: flat.truth[image] for image in flat.at_random(seed)[:budget]})
            print(f"seed {seed}, {budget} at random: {accuracy()}", flush=True)


def review(data, planted=30, grids=3):
    flat = Flat("clothing", clothing(data)[0])
    for seed in range(5):
        rng, wrong, shown = np.random.default_rng(seed), set(flat.at_random(seed)[:planted]), []
        others = {image: sorted(set(flat.truth.values()) - {flat.truth[image]}) for image in sorted(wrong)}
        labeller, _ = flat.labeller(seed, flat.truth | {image: str(rng.choice(some)) for image, some in others.items()})
        for _ in range(grids):
            shown += (images := [tile.image for tile in labeller.view.tiles])
            labeller.act(Assign({image: flat.truth[image] for image in images}), labeller.view.revision)
            labeller.act(Confirm(), labeller.view.revision)
        print(f"seed {seed}: {len(wrong.intersection(shown))} of {planted} planted, among the first {len(shown)} shown")


@contextmanager
def served(home, *options):
    """Prints how long the first grid and its images took to arrive."""
    began, command = time.perf_counter(), [*CONVOLVA, "label", "images", "--out", "labels.csv", "--port", "0", *options]
    environment = os.environ | {"CONVOLVA_CACHE": str(home / "cache")}
    with subprocess.Popen(command, cwd=home, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            with httpx.Client(base_url=server.stdout.readline().split()[-1], trust_env=False, timeout=60) as client:
                for tile in client.get("/view").json()["view"]["tiles"]:
                    client.get("/image/tile", params={"name": tile["image"]}).raise_for_status()
                print(f"  first grid after {time.perf_counter() - began:.1f} s", flush=True)
                yield client, began
        finally:
            server.kill()


def time_steps(client, truth, title, going_on):
    """Every second: one request that labels the grid, and one that confirms it, refits and chooses the next."""
    seconds = []
    while going_on(page := client.get("/view").json(), len(seconds) // 2):
        labels = {tile["image"]: truth[tile["image"]] for tile in page["view"]["tiles"]}
        for action in ({"action": "assign", "labels": labels}, {"action": "confirm"}):
            answer = client.post("/act", json={"revision": page["view"]["revision"], "do": action}).raise_for_status()
            page = answer.json()
            seconds.append(answer.elapsed.total_seconds())
        time.sleep(1)
    median, high, most = 1000 * np.percentile(seconds, (50, 95, 100))
    print(f"  {len(seconds)} steps {title}: median {median:.0f} ms, 95th percentile {high:.0f}, longest {most:.0f}")


def speed(data):
    pool, test = clothing(data)
    with tempfile.TemporaryDirectory() as scratch:
        home, truth, photos = Path(scratch), {}, itertools.cycle((pool | test).items())
        (home / "images").mkdir()
        for index, (file, label) in enumerate(itertools.islice(photos, MANY)):
            truth[shutil.copy(file, home / "images" / f"{index:05}.jpg").relative_to(home).as_posix()] = label

        print("With nothing compiled or cached")
        with served(home) as (client, began):
            while "features" not in client.get("/view").json()["status"]:
                time.sleep(0.2)
            print(f"  the network is ready after {time.perf_counter() - began:.0f} s")
        shutil.rmtree(home / "cache" / "features", ignore_errors=True)
        (home / "labels.csv").unlink()
        print("With MobileNet compiled, and no features")
        with served(home) as (client, began):
            time_steps(
                client,
                truth,
                "beside MobileNet",
                lambda page, _: BACKBONES[0] in page["status"] and f"{MANY:,} of" not in page["status"],
            )
            print(f"  MobileNet's features after {time.perf_counter() - began:.0f} s")
            time_steps(client, truth, "beside ConvNeXt", lambda _, grids: grids < 40)
            print(f"  after {time.perf_counter() - began:.0f} s: {client.get('/view').json()['status']}")
        print("With the features cached")
        with served(home, "--model", BACKBONES[0]) as (client, _):
            time_steps(client, truth, "alone", lambda _, grids: grids < 10)
        print("The same, with every image labelled")
        rows = "".join(f"{image},{label},\n" for image, label in truth.items())
        (home / "labels.csv").write_text(f"image,label,suggestion\n{rows}")
        (home / ".labels.csv.journal").unlink()
        with served(home, "--model", BACKBONES[0]) as (client, _):
            time_steps(client, truth, "of review", lambda _, grids: grids < 5)


if __name__ == "__main__":
    {one.__name__: one for one in (curves, train, review, speed)}[sys.argv[2]](Path(sys.argv[1]), *sys.argv[3:])
