"""The choice of a device and the settings for it. The CPU stands in for each GPU, with that GPU's faults added."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from drawn_classes import QUICK, TINY_NETWORK, write_classes
from torch import nn
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode

import convolva
from convolva.inference import backend as backends
from convolva.inference.backend import Backend
from convolva.inference.devices import choose_backend
from convolva.inference.mps import Workarounds
from convolva.inference.tf32 import without_tf32
from convolva.tasks.options import Options
from convolva.training.device import agreed_backend
from convolva.training.trainer import Trainer

CPU = torch.device("cpu")
CONFIG = SimpleNamespace(scale=np.ones(3, "f"), shift=np.zeros(3, "f"))
PIXELS = np.zeros((2, 8, 8, 3), np.uint8)


class Convolutions(TorchDispatchMode):
    """Passes what each convolution of this name gives through `change`."""

    def __init__(self, name, change):
        super().__init__()
        self.name, self.change = name, change

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return self.change(result) if func.overloadpacket.__name__ == self.name else result


@pytest.fixture
def cuda(monkeypatch):
    """Two GPUs. Whatever runs on one runs inside `cuda.faults`."""
    gpus = SimpleNamespace(faults=nullcontext(), half_type=torch.bfloat16)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", lambda _: gpus.faults)
    monkeypatch.setattr(Backend, "device", CPU)
    monkeypatch.setattr(Backend, "half_type", property(lambda it: gpus.half_type if it.precision == "fast" else None))
    return gpus


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(Backend, "device", CPU)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("shapes"), each=6)


def no_kernels(_):
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors...")


class TestAuto:
    @pytest.mark.parametrize("half_type", [None, torch.float16, torch.bfloat16])
    @pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
    def test_takes_a_gpu_that_only_rounds_and_draws_no_random_number(self, cuda, capsys, half_type, mode):
        cuda.half_type, state = half_type, torch.get_rng_state()
        with mode():
            assert choose_backend("auto", "fast", index=3) == Backend("cuda:1", "fast")
        assert torch.equal(torch.get_rng_state(), state) and not capsys.readouterr().err

    @pytest.mark.parametrize(
        ("name", "change", "words"),
        [
            ("convolution", no_kernels, "no kernel image is available"),
            ("convolution", lambda y: y * float("nan"), "by nan%"),
            ("convolution_backward", lambda grads: (grads[0], grads[1].flip(-1), grads[2]), "differed from the CPU's"),
        ],
    )
    @pytest.mark.parametrize("precision", ["fast", "float32"])
    def test_says_why_it_leaves_one_that_fails_or_is_wrong(self, cuda, capsys, precision, name, change, words):
        cuda.faults = Convolutions(name, change)
        assert choose_backend("auto", precision) == Backend("cpu", precision)
        said = capsys.readouterr().err
        assert "Using the CPU, because on cuda:0" in said and words in said

    def test_then_trains_without_touching_it_again(self, cuda, data, tmp_path, monkeypatch):
        def unusable(*_):
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

        for name in ("device", "_lazy_init", "is_current_stream_capturing"):
            monkeypatch.setattr(torch.cuda, name, unusable)
        assert convolva.train(data, tmp_path, **QUICK).backend.name == "cpu"

    def test_is_not_what_a_gpu_that_is_named_goes_through(self, cuda):
        cuda.faults = Convolutions("convolution", no_kernels)
        assert choose_backend("cuda", "fast", index=1).name == "cuda:1"

    def test_keeps_a_mac_on_our_kernels(self, mac):
        assert [choose_backend(device, "fast").name for device in ("auto", "mps")] == ["cpu", "mps"]


class TestProcesses:
    @staticmethod
    def agree(monkeypatch, *own):
        """What each of the processes takes, when these are what each would take alone."""
        here, given, together = threading.local(), [], threading.Barrier(len(own))
        monkeypatch.setattr("convolva.training.device.choose_backend", lambda *_: here.backend)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(8, 6), (7, 5)][device.index])

        def total(values):
            given.append(values)
            together.wait()
            return np.sum(given, 0).tolist()

        def process(rank):
            here.backend = Backend(own[rank], "fast")
            return agreed_backend(Options(), SimpleNamespace(size=len(own), leads=not rank, total=total))

        with ThreadPoolExecutor(len(own)) as pool:
            return [(backend.name, backend.half_type) for backend in pool.map(process, range(len(own)))]

    def test_all_leave_their_gpus_if_one_must(self, monkeypatch, capsys):
        assert self.agree(monkeypatch, "cuda:0", "cpu", "cuda:1") == [("cpu", None)] * 3
        assert capsys.readouterr().err == "All 3 processes use the CPU, because only 2 can use a GPU.\n"

    def test_all_scale_their_losses_if_one_must(self, monkeypatch):
        assert self.agree(monkeypatch, "cuda:0", "cuda:0") == [("cuda:0", torch.bfloat16)] * 2
        assert self.agree(monkeypatch, "cuda:0", "cuda:1") == [("cuda:0", torch.float16), ("cuda:1", torch.float16)]


class TestBfloat16:
    @pytest.mark.parametrize(
        ("machine", "capability", "instructions", "onednn", "expected"),
        [
            ("x86_64", "AVX512", True, True, torch.bfloat16),  # Zen 4
            ("AMD64", "AVX512", False, True, None),  # Skylake
            ("x86_64", "AVX2", False, False, None),  # Zen 3
            ("aarch64", "SVE256", False, True, torch.bfloat16),  # Graviton 3
            ("aarch64", "DEFAULT", False, False, None),
        ],
    )
    def test_follows_the_processor(self, monkeypatch, machine, capability, instructions, onednn, expected):
        monkeypatch.setattr(backends.platform, "machine", lambda: machine)
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: instructions)
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn, raising=False)
        assert Backend("torch-cpu", "fast").half_type == expected

    @pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="for x86")
    @pytest.mark.parametrize("forced", [{"ONEDNN_MAX_CPU_ISA": "AVX2"}, {"ATEN_CPU_CAPABILITY": "avx2"}], ids=str)
    def test_is_off_where_pytorch_is_held_to_avx2(self, forced):
        script = "from convolva.inference.backend import Backend; print(Backend('torch-cpu', 'fast').half_type)"
        assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | forced).split() == [b"None"]


def tf32():
    return [switch.fp32_precision == "tf32" for switch in (torch.backends.cudnn.conv, torch.backends.cuda.matmul)]


class TestTF32:
    def test_is_off_for_every_convolution_of_a_float32_run_and_of_its_predictions(self, cuda, data, tmp_path):
        seen, before = set(), tf32()
        cuda.faults = Convolutions("convolution_backward", lambda grads: seen.add(any(tf32())) or grads)
        model = convolva.train(data, tmp_path, **QUICK, device="cuda", precision="float32")
        assert (seen, tf32()) == ({False}, before) and any(before)
        seen.clear()
        cuda.faults = Convolutions("convolution", lambda y: seen.add(any(tf32())) or y)
        model.predict(PIXELS[0])
        assert (seen, tf32()) == ({False}, before)

    def test_stays_off_until_the_last_block_ends(self):
        before, first, second = tf32(), without_tf32(), without_tf32()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        during = tf32()
        second.__exit__(None, None, None)
        assert (during, tf32()) == ([False, False], before)

    def test_comes_back_as_the_user_set_it_in_either_of_pytorchs_styles(self):
        script = """
import torch
from torch import backends
from convolva.inference.tf32 import without_tf32
def block():
    with without_tf32():
        assert backends.cudnn.conv.fp32_precision == backends.cuda.matmul.fp32_precision == "ieee"
backends.fp32_precision = "tf32"
block()
assert backends.cuda.matmul.fp32_precision == "tf32"
backends.fp32_precision = "none"
assert backends.cuda.matmul.fp32_precision == "none"
torch.set_float32_matmul_precision("high")
block()
print(torch.get_float32_matmul_precision(), backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32)
"""
        assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"high", b"True", b"True"]


class Metal(TorchDispatchMode):
    """Raises wherever mps would be wrong or abort."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name.endswith("backward") and ("batch_norm" in name or "pool2d" in name):
            x = args[1]
            if not x.is_contiguous() or suggest_memory_format(x) != torch.contiguous_format:
                raise NotImplementedError(f"{name} of a map that is not channels first")
        if name == "_adaptive_avg_pool2d" and any(a % b for a, b in zip(args[0].shape[-2:], args[1], strict=True)):
            raise NotImplementedError(f"{name} of sizes that do not divide")
        return func(*args, **kwargs or {})


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


class TestMps:
    @pytest.mark.parametrize(
        "layer",
        [nn.BatchNorm2d(4), nn.AvgPool2d(2), nn.MaxPool2d(2), *map(nn.AdaptiveAvgPool2d, [2, 3, (13, 2), (None, 4)])],
        ids=str,
    )
    def test_each_fault_is_avoided_with_the_same_numbers(self, layer):
        network, x = nn.Sequential(ChannelsLast(), layer), torch.randn(2, 4, 8, 10, dtype=torch.float64)

        def step(mode):
            with mode:
                y = network.double()(x.requires_grad_())
            return y, *torch.autograd.grad(y.sin().sum(), x)

        with Metal(), pytest.raises(NotImplementedError):
            step(nullcontext())
        with Metal():
            found = step(Workarounds())
        torch.testing.assert_close(found, step(nullcontext()), rtol=1e-6, atol=1e-6)

    @pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet", "test_resnet"])
    def test_so_are_they_in_timms_networks(self, mac, name):
        backend = Backend("mps", "float32")
        network = backend.place(timm.create_model(name))
        with Metal():
            with backend.forward_pass():
                logits = network(backend.normalise(np.ones((2, 64, 64, 3), np.uint8), CONFIG))
            logits.sum().backward()
        assert all(weight.grad.is_contiguous() for weight in network.parameters())

    @pytest.mark.parametrize(
        "options", [{}, {"transfer": "partial", "frozen": 1, "epochs": 7}], ids=["images", "cached features"]
    )
    def test_and_in_training(self, mac, data, tmp_path, monkeypatch, options):
        if options:
            torch.save(convolva.nets.create(f"{TINY_NETWORK}, dense 3").state_dict(), tmp_path / "start.pt")
            options |= {"weights": tmp_path / "start.pt", "size": 24}
        step, inputs = Trainer.step, []

        def stepping(trainer, batch, lr):
            inputs.extend(batch.inputs)
            with Metal():
                return step(trainer, batch, lr)

        monkeypatch.setattr(Trainer, "step", stepping)
        convolva.train(data, tmp_path / "run", **QUICK | options, device="mps")
        assert {(x.shape[1], x.is_contiguous()) for x in inputs} == {(8 if options else 3, True)}

    def test_every_call_is_made_in_the_one_turn_that_all_models_share(self, mac):
        class Calls(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                in_turn[func.__name__] = backends._turns["mps"].locked()
                return func(*args, **kwargs or {})

        in_turn, networks = {}, [nn.Conv2d(3, 4, 3) for _ in range(2)]
        forwards = [Backend("mps", "float32").forward(lambda one=one: one, CONFIG) for one in networks]
        with Calls():
            for forward in forwards:
                forward(PIXELS, None)
        assert {"to", "conv2d", "cpu"} <= in_turn.keys() and all(in_turn.values())
