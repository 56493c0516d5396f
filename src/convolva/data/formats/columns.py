"""What people call the columns of a table, or the attributes of a shape, and what they write in them."""

import re
from collections.abc import Iterable
from pathlib import Path

from convolva.data.records import Split
from convolva.errors import InputError

FILE_COLUMNS = (
    *("filepath", "imagepath", "imgpath", "path", "filename", "file", "imagefile", "imagefilename", "imagename"),
    *("image", "imgname", "img", "fname", "picture", "photo", "imageid", "imgid", "id", "idcode", "name"),
)
LABEL_COLUMNS = (
    *("label", "labels", "labelname", "classname", "class", "classes", "categoryname", "category", "categories"),
    *("tags", "tag", "target", "diagnosis", "dx", "findinglabels", "species", "breed"),
    *("classid", "labelid", "categoryid"),
)
# What is true and what is false in a column of each of these names.
SPLIT_FLAGS: dict[str, tuple[Split, Split]] = {
    **dict.fromkeys(("isvalid", "isval"), ("val", "train")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("train", "test")),
    "istest": ("test", "train"),
}
SPLIT_COLUMNS = ("split", "subset", "set", "dataset", "partition", "usage", "phase", "traintest", *SPLIT_FLAGS)
LABELLED_COLUMNS = ("image", "label", "suggestion")  # with which a table of `convolva label` begins
IGNORE_COLUMNS = ("difficult", "iscrowd", "isgroupof", "ignore")
DENIED = "a confidence of 0 means that the class is absent"
BLANKS = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none", "-"})

# As spreadsheets save them in English, German, French, Spanish, Italian, Portuguese, Dutch, Polish and Russian.
_TRUE = "true", "yes", "y", "x", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar", "prawda", "истина"
_FALSE = "false", "no", "n", "", "falsch", "faux", "falso", "onwaar", "fałsz", "ложь"
_TRUTHS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)

_FORMULA = re.compile(r"'*(\s*[-=+@]|[\t\r\n])")


def column_key(name: str) -> str:
    """`X_Min (px)` is `xmin`."""
    return re.sub(r"[(\[].*[)\]]|[\W_]", "", name.lower())


def whole_number(cell: str) -> int | None:
    """Also as a spreadsheet may write it: `1.0`, `1,0` or `1.00E+00`."""
    match = re.fullmatch(r"([-+]?\d{1,18})([.,]0*)?(e\+?0+)?", cell, re.IGNORECASE)
    return int(match[1]) if match else None


def truth(cell: str) -> bool | None:
    """None, where it is neither. -1 is how some data sets say no, and others that they do not know."""
    if (number := whole_number(cell)) in (-1, 0, 1):
        return number == 1
    return _TRUTHS.get(cell.lower())


def inert(text: str) -> str:
    """A spreadsheet runs text that looks like a formula, unless an apostrophe comes first."""
    return f"'{text}" if _FORMULA.match(text) else text


def from_inert(cell: str) -> str:
    """The text that `inert` was given. A spreadsheet may have saved it with the apostrophe or without."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def no_such_column(file: Path, label_column: str, names: Iterable[str]) -> InputError:
    return InputError(f"{file}: there is no column {label_column!r}. Choose from: {', '.join(filter(None, names))}")
