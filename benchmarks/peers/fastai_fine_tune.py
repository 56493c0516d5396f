"""fastai's quick start on a folder of classes: ResNet-18 at 224 pixels and `fine_tune(3)`.

    python fastai_fine_tune.py TRAIN TEST

Prints the wall clock at the end of training, so that the caller can leave scoring out of the time, then the accuracy.
"""

import json
import sys
import time
from pathlib import Path

from fastai.vision.all import ImageDataLoaders, Resize, accuracy, get_image_files, set_seed, vision_learner
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision import models


def resnet18(**_):
    """torchvision's ImageNet weights, from the hub that Convolva's come from."""
    network = models.resnet18()
    network.load_state_dict(load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors")), strict=False)
    return network


def main(train, test):
    from fastai.vision.learner import model_meta

    model_meta[resnet18] = model_meta[models.resnet18]  # where to cut, the layer groups and the normalisation
    set_seed(0)
    loaders = ImageDataLoaders.from_folder(train, valid_pct=0.2, seed=0, item_tfms=Resize(224))
    learner = vision_learner(loaders, resnet18, metrics=accuracy)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(3)
        finished = time.time()
        _, score = learner.validate(dl=loaders.test_dl(get_image_files(test), with_labels=True))
    print(json.dumps({"finished": finished, "accuracy": score}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
