import json
from dataclasses import fields

import numpy as np
import pytest

from convolva.errors import InputError
from convolva.tasks.options import Options


def test_numpys_numbers_are_numbers():
    options = Options.checked({"seed": np.int64(3), "lr": np.float32(0.5), "flip": np.False_})
    assert json.loads(json.dumps(options.given())) == {"seed": 3, "lr": 0.5, "flip": False}


@pytest.mark.parametrize("name", [field.name for field in fields(Options)])
def test_every_option_refuses_a_value_of_another_kind(name):
    with pytest.raises(InputError, match="must be"):
        Options.checked({name: [1.5]})


@pytest.mark.parametrize(
    ("keywords", "words"), [({"epoch": 3}, "no option 'epoch'"), ({"flip": "no"}, "True or False")]
)
def test_a_slip_is_named(keywords, words):
    with pytest.raises(InputError, match=words):
        Options.checked(keywords)


def test_batch_size_is_another_name_for_batch_but_not_a_second_option():
    assert Options.checked({"batch_size": 8}) == Options.checked({"batch": 8, "batch_size": None}) == Options(batch=8)
    with pytest.raises(InputError, match="batch and batch_size are one option"):
        Options.checked({"batch": 8, "batch_size": 8})
