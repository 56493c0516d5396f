"""segmentation-models-pytorch's U-Net on ResNet-18, for `segmentation.py`: python smp_unet.py TRAIN TEST MASKS

500 steps of four 256-pixel crops, by cross-entropy and Dice, with channels last, fused AdamW, and bfloat16 where the
processor has it. It prints the seconds until it was trained, and writes a mask for each test image.
"""

import sys
import time
from pathlib import Path

began = time.perf_counter()

import numpy as np  # noqa: E402
import segmentation_models_pytorch as smp  # noqa: E402
import timm  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402
from torch.nn import functional  # noqa: E402

STEPS, BATCH, CROP = 500, 4, 256
MEAN, STD = (torch.tensor(values)[:, None, None] for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))


def tensor(path, mode):
    return torch.from_numpy(np.atleast_3d(np.array(Image.open(path).convert(mode)))).permute(2, 0, 1) / 255


def crop(image, mask):
    both = torch.cat([image, mask])
    both = functional.pad(both, (0, max(CROP - both.shape[2], 0), 0, max(CROP - both.shape[1], 0)))
    top, left = (int(torch.randint(side - CROP + 1, ())) for side in both.shape[1:])
    return both[:, top : top + CROP, left : left + CROP].flip([axis for axis in (1, 2) if torch.rand(()) < 0.5])


def logits_of(images):
    with torch.autocast("cpu", enabled=torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()):
        return model(images.contiguous(memory_format=torch.channels_last)).float()


train, test, out = map(Path, sys.argv[1:4])
torch.manual_seed(int(sys.argv[4]) if sys.argv[4:] else 0)
pairs = [
    ((tensor(path, "RGB") - MEAN) / STD, tensor(path.with_suffix(".png"), "L").round())
    for path in sorted(train.rglob("*.jpg"))
]
model = smp.Unet("resnet18", encoder_weights=None)
model.encoder.load_state_dict(timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict())
model.to(memory_format=torch.channels_last)
optimizer, dice = torch.optim.AdamW(model.parameters(), fused=True), smp.losses.DiceLoss("binary")
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=STEPS)
for _ in range(STEPS):
    images, masks = torch.stack([crop(*pairs[index]) for index in torch.randint(len(pairs), (BATCH,))]).split(3, 1)
    logits, masks = logits_of(images).contiguous(), masks.contiguous()
    (functional.binary_cross_entropy_with_logits(logits, masks) + dice(logits, masks)).backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
print(f"{time.perf_counter() - began:.1f}", flush=True)

model.eval()
for path in sorted(test.rglob("*.jpg")):
    image = (tensor(path, "RGB") - MEAN) / STD
    _, height, width = image.shape
    with torch.no_grad():
        found = logits_of(functional.pad(image, (0, -width % 32, 0, -height % 32))[None])[0, 0, :height, :width] > 0
    (target := out / path.relative_to(test).with_suffix(".png")).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(found.numpy() * np.uint8(255)).save(target)
