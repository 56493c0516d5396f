import os
import socket
import subprocess
import sys

import pytest
import timm
import torchvision

from convolva import nets


@pytest.mark.parametrize("name", [name for name in nets.NAMES if nets.describe(name).weights])
def test_each_record_agrees_with_timms(name):
    description = nets.describe(name)
    ours = description.weights
    theirs = timm.get_pretrained_cfg(ours.source.removeprefix("timm/"))
    assert (ours.source, ours.licence, ours.interpolation) == (theirs.hf_hub_id, theirs.license, theirs.interpolation)
    assert (ours.mean, ours.std, description.size) == (theirs.mean, theirs.std, theirs.input_size[-1])


def test_imagenets_names_are_torchvisions():
    ours, theirs = nets.imagenet_classes(), torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
    assert len(set(ours)) == 1000
    assert {a.split()[0] for a, b in zip(ours, theirs, strict=True) if a != b} == {"crane", "maillot"}


def python(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, text=True, env=os.environ | environment, stderr=subprocess.STDOUT)


def test_records_and_names_need_no_torch():
    script = "import sys; from convolva import nets; nets.describe('resnet18'); nets.imagenet_classes()"
    assert python(f"{script}; print('torch' in sys.modules)").strip() == "False"


def test_offline_one_message_says_how_to_pass_a_file_and_nothing_slow_is_imported(tmp_path):
    script = """
import sys
from convolva import InputError, nets
nets.create("lenet")
try:
    nets.create("resnet18", pretrained=True)
except InputError as error:
    print(error, sorted({"timm", "torchvision", "torch._dynamo"} & set(sys.modules)))
"""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{closed.getsockname()[1]}"
        printed = python(script, HF_ENDPOINT=hub, HF_HUB_CACHE=str(tmp_path), no_proxy="127.0.0.1")
    assert printed.count("\n") == 1
    assert "timm/resnet18.tv_in1k" in printed and "--weights FILE" in printed and printed.endswith("[]\n")
