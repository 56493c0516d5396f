"""The usual PyTorch script that names the class of each photo in a folder, with ResNet-18 at 224 pixels.

    python dataloader_predict.py FOLDER [best]

`best` adds what a careful user would: channels last and bfloat16.
"""

import os
import sys

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision import datasets, models, transforms


def main(folder, best=None):
    network = models.resnet18().eval()
    network.load_state_dict(load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors")), strict=False)
    layout = torch.channels_last if best else torch.contiguous_format
    network.to(memory_format=layout)
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    photos = datasets.ImageFolder(
        folder, transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalise])
    )
    with torch.inference_mode(), torch.autocast("cpu", enabled=bool(best)):
        for batch, _ in torch.utils.data.DataLoader(photos, batch_size=32, num_workers=os.cpu_count()):
            print(*network(batch.to(memory_format=layout)).argmax(1).tolist(), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
