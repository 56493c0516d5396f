"""Whatever is done, and wherever it is cut short, the files hold exactly the steps that were acknowledged."""

import csv
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from convolva.data.formats import read_dataset
from convolva.errors import InputError
from convolva.label.actions import Add, Assign, Confirm, Remove, Rename, Switch, Undo, Unskip
from convolva.label.journal import Journal, State
from convolva.label.labeller import Labeller, Outdated
from convolva.label.pile import Pile
from convolva.label.sheet import Sheet

CLASSES = ["cat", "dog", "=1+1", "'=x", "-1", "a;b", "c, d", 'say "hi"', "NA", "#REF!", '{"a": 1}', "x.png", "猫|犬"]
FILES = ["=cmd.png", "@a.png", " b.png", "#c.png", "d;e.png", "f,g.png", "'h.png", "'=i.png", "é.png"]
FILES += [f"{index};.png" for index in range(21)]


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def start(tmp_path_factory, clusters):
    """Opens the labels of a folder of hostile names, anew or as they were left."""
    folder = tmp_path_factory.mktemp("journal").resolve()
    for name in FILES:
        Image.new("L", (4, 4)).save(folder / name)
    pile = Pile.of(folder, folder)
    embedding, _ = clusters([15, 15], names=list(pile.images))

    def opened(fresh=False):
        if fresh:
            opened.file.unlink(missing_ok=True)
        journal = Journal(Sheet(opened.file, pile), State() if fresh else None)
        return Labeller(pile, journal, embedding, seed=0), journal

    opened.file = folder / "labels.csv"
    return opened


def do(labeller, *actions):
    for action in actions:
        labeller.act(action, labeller.view.revision)


def label_all(labeller, name):
    do(labeller, Assign({tile.image: name for tile in labeller.view.tiles}), Confirm())


def dying_at(move):
    """The process ends just before it would move its `move`th file into place."""
    moves, replace = iter(range(move, -1, -1)), Path.replace

    def moved(source, target):
        if not next(moves):
            raise Killed
        return replace(source, target)

    return mock.patch.object(Path, "replace", moved)


def actions(view):
    names, images = st.sampled_from(CLASSES), [tile.image for tile in view.tiles]
    known = st.sampled_from([name for name, _ in view.classes] or CLASSES)
    labels = st.dictionaries(st.sampled_from(images), names | st.just(""), min_size=1) if images else st.just({})
    modes = st.sampled_from(["teach", "check", "sweep", "review"])
    plain = st.sampled_from([Confirm(), Undo(), Unskip()])
    return st.one_of(
        labels.map(Assign), plain, names.map(Add), known.map(Remove), st.builds(Rename, known, names), modes.map(Switch)
    )


@settings(max_examples=30)
@given(st.data())
def test_steps_kills_and_undos_in_any_order(start, data):
    labeller, journal = start(fresh=True)
    history = []  # the state before each step that can be undone
    for _ in range(12):
        action, before, steps = data.draw(actions(labeller.view)), journal.state, len(journal._steps)
        try:
            with dying_at(data.draw(st.sampled_from([2, 2, 0, 1]))):
                do(labeller, action)
        except InputError:
            assert journal.state == before
        except Killed:
            labeller, journal = start()
            # The step that was cut short is either whole or absent.
            assert len(journal._steps) != steps or isinstance(action, Switch) or journal.state == before
        if len(journal._steps) < steps:
            assert isinstance(action, Undo) and journal.state == history.pop()
        elif len(journal._steps) > steps:
            history.append(before)
            wanted, _ = action.on(before)
            assert (journal.state.labels, journal.state.marks) == (wanted.labels, wanted.marks)

    assert start()[1].state.labels == journal.state.labels
    with start.file.open(encoding="utf-8-sig", newline="") as file:
        assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for row in csv.reader(file) for cell in row)
    if journal.state.labels:
        read = {one.image.name: one.labels for one in read_dataset(start.file).samples}
        assert read == {image: (label,) for image, label in journal.state.labels.items()}
    labeller, journal = start()
    for earlier in reversed(history):
        do(labeller, Undo())
        assert journal.state == earlier
    assert labeller.view.undo is None


def test_train_reads_every_name_and_no_suggestion(start):
    labeller, journal = start(fresh=True)
    do(labeller, Assign(dict(zip([tile.image for tile in labeller.view.tiles], CLASSES, strict=False))), Confirm())
    label_all(labeller, CLASSES[-1])
    with start.file.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert all((start.file.parent / row["image"]).is_file() for row in rows) and len(rows) == len(FILES)
    assert all(bool(row["label"]) != bool(row["suggestion"]) for row in rows)
    for source in (start.file, start.file.parent):
        dataset = read_dataset(source)
        assert dataset.names == tuple(sorted(CLASSES)) and len(dataset.samples) == 24
        assert {one.image.name: one.labels[0] for one in dataset.samples} == journal.state.labels


def test_a_merge_moves_the_labels_and_the_suggestions_on_the_page(start):
    labeller, _ = start(fresh=True)
    label_all(labeller, "cat")
    label_all(labeller, "dog")
    do(labeller, Add("bird"), Rename("cat", "bird"), Rename("dog", "bird"))
    assert labeller.view.classes == [("bird", 24)] and {tile.suggestion for tile in labeller.view.tiles} == {"bird"}
    with pytest.raises(InputError, match="bird has images"):
        do(labeller, Remove("bird"))


def test_an_action_from_a_page_that_is_out_of_date_is_refused(start):
    labeller, journal = start(fresh=True)
    old = labeller.view
    label_all(labeller, "cat")
    with pytest.raises(Outdated):
        labeller.act(Assign({old.tiles[0].image: "dog"}), old.revision)
    assert set(journal.state.labels.values()) == {"cat"}


def test_what_a_spreadsheet_saves_meanwhile_is_kept(start):
    labeller, journal = start(fresh=True)
    first, second = (tile.image for tile in labeller.view.tiles[:2])
    do(labeller, Assign({first: "cat", second: "cat"}))
    rows = [("image", "label", "suggestion", "note"), (f"./{first}", "=lynx", "", "a;b"), (f"./{second}", "cat")]
    with start.file.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=";").writerows([*rows, ("moved\\away.png", "dog")])
    do(labeller, Undo())
    assert journal.state.labels == start()[1].state.labels == {first: "=lynx", "moved/away.png": "dog"}
    assert ',\'=lynx,,"a;b"' in start.file.read_text("utf-8")


def test_labels_that_a_stale_spreadsheet_removes_are_reported_and_can_be_brought_back(start):
    labeller, journal = start(fresh=True)
    label_all(labeller, "cat")
    stale = start.file.read_bytes()
    label_all(labeller, "dog")
    labels = journal.state.labels
    start.file.write_bytes(stale)
    with pytest.raises(Outdated, match="without 12 labels"):
        do(labeller, Confirm())
    labeller, journal = start()
    assert set(journal.state.labels.values()) == {"cat"}
    do(labeller, Undo())
    assert start()[1].state.labels == labels


def test_a_file_that_cannot_be_read_or_written_is_left_as_it_is(start):
    labeller, journal = start(fresh=True)
    saved, real = start.file.read_bytes(), Path.replace

    def disk_full(source, target):
        if target == start.file:
            raise OSError(28, "No space left on device")
        return real(source, target)

    with mock.patch.object(Path, "replace", disk_full), pytest.raises(OSError, match="No space left"):
        label_all(labeller, "cat")
    assert start.file.read_bytes() == saved and journal.state == start()[1].state and not journal.state.labels

    start.file.write_text(twice := "image,label,suggestion\na.png,cat\na.png,dog\n")
    with pytest.raises(InputError, match=r"line 3: a\.png has another label"):
        label_all(labeller, "cat")
    assert start.file.read_text() == twice


def test_a_damaged_journal_costs_only_the_undo(start, capsys):
    label_all(start(fresh=True)[0], "cat")
    start.file.with_name(".labels.csv.journal").write_bytes(b"\x00{")
    view = start()[0].view
    assert (view.labelled, view.undo) == (12, None) and "The labels are whole" in capsys.readouterr().err
