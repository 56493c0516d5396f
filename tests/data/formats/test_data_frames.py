import pandas as pd
import pytest
from drawn_classes import QUICK, weights_of, write_classes

import convolva
from convolva.data.formats import read_dataset


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = sorted(write_classes(tmp_path / "photos", each=8).glob("*/*"))
    return pd.DataFrame(
        {"image": [str(f.relative_to(tmp_path)) for f in files], "label": [f.parent.name for f in files]}
    )


def gist(dataset):
    return dataset.format, [(one.name, one.labels, one.instances, one.split, one.columns) for one in dataset.samples]


def deeplabcuts(table):
    columns = pd.MultiIndex.from_product([["me"], ["nose"], ["x", "y"]], names=["scorer", "bodyparts", "coords"])
    return pd.DataFrame([[3.5, 4]] * len(table), list(table.image), columns)


@pytest.mark.parametrize(
    ("change", "index", "form"),
    [
        (lambda table: table.sample(frac=0.7, random_state=0), False, "label CSV"),
        (lambda table: table.set_index("image"), True, "label CSV"),
        (
            lambda table: table.assign(label=table.label.where(table.index > 2), is_valid=table.index % 2 > 0),
            False,
            "label CSV",
        ),
        (lambda table: table.assign(label=[[name, "a b"] for name in table.label]), False, "label CSV"),
        (lambda table: table.assign(xmin=1, ymin=2.5, xmax=9, ymax=12), False, "box CSV"),
        (lambda table: table.assign(nose_x=3, nose_y=4), False, "point CSV"),
        (deeplabcuts, True, "DeepLabCut"),
    ],
)
def test_it_is_read_as_its_csv_file(change, index, form, table):
    change(table).to_csv("labels.csv", index=index)
    assert gist(read_dataset(change(table))) == (form, gist(read_dataset("labels.csv"))[1])


def test_train_and_evaluate_take_one(table, tmp_path):
    table.to_csv("labels.csv", index=False)
    model, other = convolva.train(table, **QUICK), convolva.train("labels.csv", **QUICK)
    assert weights_of(tmp_path / "DataFrame-model") == weights_of(other.path)
    assert model.evaluate(table, report="a.html").metrics == model.evaluate("labels.csv").metrics


def test_a_mistake_is_named(table):
    with pytest.raises(convolva.InputError, match="DataFrame: there is no column 'breed'"):
        read_dataset(table, label_column="breed")
    with pytest.raises(convolva.InputError, match="DataFrame: "):
        read_dataset(pd.DataFrame())
    with pytest.raises(convolva.InputError, match="a list is not labelled data"):
        convolva.train(list(table.image))


def test_numbered_classes_stay_whole_beside_a_missing_one(table):
    assert read_dataset(table.assign(label=(table.index % 2).where(table.index > 0))).names == ("0", "1")
