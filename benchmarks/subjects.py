"""The networks and images that the engine's benchmarks run on."""

import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from convolva import nets
from convolva.data.files import find_images
from convolva.data.resize import Resize

# These list their tensors in the same order as torchvision's definitions do.
PRETRAINED = {
    "vgg16": "vgg16.tv_in1k",
    "resnet18": "resnet18.tv_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenet_v2": "mobilenetv2_100.ra_in1k",
}


def define(name):
    """torchvision's definition, `timm:NAME`, a U-Net, or our LeNet or a line of layers for 28x28 grey images."""
    torch.manual_seed(0)
    if name == "lenet" or "," in name:
        return nets.create(name, classes=10, channels=1, size=28)
    if name.startswith("unet"):
        return nets.UNet(10, **dict.fromkeys(name.split("-")[1:], True))
    if name.startswith("timm:"):
        import timm

        return timm.create_model(name.removeprefix("timm:"))
    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    return torchvision.models.get_model(name, **options)


@torch.no_grad()
def trained(name):
    """In eval mode, with pretrained weights where the hub has them. Elsewhere random ones keep their scale."""
    network = define(name)
    if name in PRETRAINED:
        import timm

        with torch.device("meta"):
            order = timm.create_model(PRETRAINED[name]).state_dict()
        weights = load_file(hf_hub_download(f"timm/{PRETRAINED[name]}", "model.safetensors"))
        for tensor, key in zip(network.state_dict().values(), order, strict=True):
            tensor.copy_(weights[key].view(tensor.shape))
    elif not name.startswith("timm:"):
        for layer in network.modules():
            if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
                torch.nn.init.kaiming_normal_(layer.weight)
    return network.eval()


def noise(name, batch):
    """An input for that network."""
    return torch.randn(batch, *((1, 28, 28) if name == "lenet" else (3, 224, 224)))


def images(folder, count, height, width):
    """Normalised photos from all over a folder, or noise without one."""
    if folder is None:
        return torch.randn(count, 3, height, width, generator=torch.Generator().manual_seed(0))
    paths = find_images(folder)
    pixels = np.stack([Resize(height, width).load(paths[i * len(paths) // count])[0] for i in range(count)])
    return ((torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225).contiguous()
