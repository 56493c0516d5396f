"""Images of other types than float32, against PyTorch in float64 and between guard pages."""

import numpy as np
import pytest
import torch
from kernel_checks import BACKWARD, FORWARD, error, force_method, most_reduced
from torch.nn import functional

from convolva.kernels.compiler.dtypes import F16, F64
from convolva.kernels.compiler.images import Image, Window
from convolva.kernels.compiler.memory import constant, new_buffer
from convolva.kernels.compiler.program import Program, Schedule
from convolva.kernels.operations import pointwise, pooling, reorder
from convolva.kernels.operations.activations import Activation
from convolva.kernels.operations.convolution import Convolution
from convolva.kernels.operations.epilogue import Epilogue
from convolva.kernels.operations.layer_norm import layer_norm
from convolva.kernels.operations.pointwise import Formula
from convolva.kernels.operations.pooling import Ranges
from convolva.kernels.products.toom_cook import Tiling
from convolva.kernels.products.weights import Filters

pytestmark = pytest.mark.usefixtures("each_isa", "guarded")

HALF, SINGLE, BYTE = np.float16, np.float32, np.uint8
types = pytest.mark.parametrize(("source", "target"), [(HALF, HALF), (HALF, SINGLE), (SINGLE, HALF), (BYTE, HALF)])
precisions = pytest.mark.parametrize("precision", ["float32", "fast"])


def noise(shape, dtype=SINGLE, seed=0):
    rng = np.random.default_rng([seed, *shape])
    return (rng.integers(0, 256, shape) if dtype == BYTE else rng.normal(size=shape)).astype(dtype)


def image(array):
    return Image(constant(array), *array.shape, array.shape[3])


def exact(array):
    """As PyTorch wants images."""
    return torch.from_numpy(array).double().permute(0, 3, 1, 2)


def run(kernel, inputs, shape, dtype):
    """The result of `kernel(s, *images, y)`."""
    s, y = Schedule(threads=2), np.full(shape, np.nan, dtype)
    kernel(s, *map(image, inputs), image(y))
    Program(s).run()
    return y


def check(kernel, inputs, expected, dtype, tolerance=FORWARD["float32"]):
    """It agrees with PyTorch to the output's precision, and is the result on float32 images, rounded only once."""
    shape = expected.permute(0, 2, 3, 1).shape
    y = run(kernel, inputs, shape, dtype)
    assert error(exact(y), expected) < tolerance + np.finfo(dtype).eps / 2
    wide = run(kernel, [x.astype(SINGLE) for x in inputs], shape, SINGLE)
    np.testing.assert_allclose(y.astype(SINGLE), wide, rtol=np.finfo(dtype).eps / 2, atol=2e-7 * np.abs(wide).max())


@types
def test_pointwise(source, target):
    x, addend, gate = noise((2, 3, 5, 21), source), noise((2, 3, 5, 21), HALF, 1), noise((2, 1, 1, 21), HALF)
    scale, shift = noise((2, 21))

    def kernel(s, x, gate, addend, y):
        pointwise.apply(s, Formula(x, constant(scale), constant(shift), gate, addend, Activation("silu")), y)

    expected = functional.silu(exact(x.astype(float) * scale + shift) * exact(gate) + exact(addend))
    check(kernel, [x, gate, addend], expected, target)


@types
@pytest.mark.parametrize("maximum", [False, True])
def test_pooling(source, target, maximum):
    x, axes = noise((2, 7, 6, 85), source), (Ranges.sliding(7, 4, 3, 2, 1), Ranges.sliding(6, 3, 3, 2, 1))
    expected = (functional.max_pool2d if maximum else functional.avg_pool2d)(exact(x), 3, 2, 1)
    check(lambda s, x, y: pooling.pool(s, x, y, *axes, maximum), [x], expected, target)


@types
def test_layer_norm(source, target):
    x, (weight, bias) = noise((2, 3, 3, 21), source), noise((2, 21))
    expected = functional.layer_norm(torch.tensor(x).double(), (21,)) * torch.tensor(weight) + torch.tensor(bias)
    check(
        lambda s, x, y: layer_norm(s, x, constant(weight), constant(bias), 1e-5, y),
        [x],
        expected.permute(0, 3, 1, 2),
        target,
    )


@types
def test_planes_are_interleaved(source, target):
    planes = noise((2, 3, 5, 7), source)
    check(lambda s, x, y: reorder.to_image(s, x.data, y, planar=True), [planes], torch.tensor(planes).double(), target)


class Layer:
    """A convolution, on the kernels and in PyTorch."""

    def __init__(self, inputs, outputs, size, stride=1, padding=None, dilation=1, groups=1, tiling=None):
        padding = size // 2 if padding is None else padding
        self.window = Window(*((n, n) for n in (size, stride, dilation, padding, padding)))
        self.weight = noise((outputs, inputs // groups, size, size)) / SINGLE(size * (inputs // groups) ** 0.5)
        self.bias, self.inputs, self.groups, self.tiling = noise((outputs,)), inputs, groups, tiling
        self.geometry = stride, padding, dilation, groups

    def on_kernels(self, monkeypatch, precision, window=None):
        force_method(monkeypatch, most_reduced(precision), self.tiling)
        strides = tuple(stride // self.weight.itemsize for stride in self.weight.strides)
        filters = Filters.of(constant(self.weight), self.weight.shape, strides, self.groups)
        return Convolution(filters, window or self.window, precision)

    def in_torch(self, x, weight=None):
        weight = torch.tensor(self.weight).double() if weight is None else weight
        return functional.conv2d(x, weight, torch.tensor(self.bias).double(), *self.geometry)


LAYERS = {
    "1x1": Layer(21, 85, 1),
    "im2col": Layer(21, 19, 3, stride=2),
    "three blocks of terms": Layer(2100, 85, 1),
    "winograd": Layer(21, 85, 3, tiling=Tiling(4, 3)),
    "depthwise": Layer(21, 21, 3, groups=21),
    "narrow groups": Layer(32, 32, 3, groups=8),
}
layers = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


@types
@precisions
@layers
def test_convolutions_with_their_epilogue(monkeypatch, source, target, precision, layer):
    x = noise((2, 7, 6, layer.inputs), source)
    sums = layer.in_torch(exact(x))
    addend, convolution = noise(sums.permute(0, 2, 3, 1).shape, source, 1), layer.on_kernels(monkeypatch, precision)

    def kernel(s, x, addend, y):
        convolution.forward(s, x, y, Epilogue(constant(layer.bias), addend, Activation("relu")))

    check(kernel, [x, addend], (sums + exact(addend)).relu(), target, FORWARD[precision])


@precisions
@layers
def test_gradients_from_half_precision_images(monkeypatch, precision, layer):
    x, convolution = noise((2, 7, 6, layer.inputs), HALF), layer.on_kernels(monkeypatch, precision)
    leaves = exact(x).requires_grad_(), torch.tensor(layer.weight).double().requires_grad_()
    y = layer.in_torch(*leaves)
    dy = noise(y.permute(0, 2, 3, 1).shape, HALF, 1)
    dx, dw = torch.autograd.grad(y, leaves, exact(dy))
    check(convolution.data_gradient, [dy], dx, HALF if layer.window.stride == (1, 1) else SINGLE, BACKWARD[precision])
    ours = run(lambda s, x, dy, dw: convolution.weight_gradient(s, x, dy, dw.data), [x, dy], dw.shape, SINGLE)
    assert error(torch.tensor(ours), dw) < BACKWARD[precision]


def test_what_overflows_or_is_no_number_stays_so():
    x = np.array([1e5, -1e5, np.nan, 65504, 1e-7], SINGLE).reshape(1, 1, 1, -1)
    y = run(lambda s, x, y: pointwise.apply(s, Formula(x), y), [x], x.shape, HALF)
    np.testing.assert_array_equal(y, torch.tensor(x).half())


class TestATypeThatCannotBeTakenRaises:
    def test_an_image_of_doubles(self):
        with pytest.raises(TypeError, match="cannot hold double"):
            Image.new(1, 1, 1, 4, F64)

    def test_storing_as_bytes(self):
        s, x = Schedule(), Image.new(1, 1, 1, 4)
        pointwise.apply(s, Formula(x), image(noise(x.shape, BYTE)))
        with pytest.raises(TypeError, match="cannot be stored as i8"):
            Program(s)

    def test_half_precision_parameters(self):
        x, scale = Image.new(1, 1, 1, 4), new_buffer(4, F16)
        with pytest.raises(TypeError, match=r"operands\.scale takes float, not half"):
            pointwise.apply(Schedule(), Formula(x, scale, scale), x)


def test_a_max_pools_gradient_finds_maxima_that_were_rounded():
    x, dy, axes = noise((2, 6, 4, 21)), noise((2, 3, 2, 21), HALF), (Ranges.adaptive(6, 3), Ranges.adaptive(4, 2))
    y = run(lambda s, x, y: pooling.pool(s, x, y, *axes, maximum=True), [x], dy.shape, HALF)
    dx = run(lambda s, *images: pooling.maximum_gradient(s, *images, *axes), [x, y, dy], x.shape, HALF)
    leaf = exact(x.astype(HALF)).requires_grad_()
    assert torch.equal(exact(dx), torch.autograd.grad(functional.max_pool2d(leaf, 2), leaf, exact(dy))[0])
