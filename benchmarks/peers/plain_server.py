"""The usual FastAPI and PyTorch server, for a classifier's model folder.

    python plain_server.py MODEL PORT [best]

`best` adds what a careful user would: channels last, bfloat16, and a request on each core.
"""

import os
import sys
import threading
from contextlib import nullcontext

import torch
import uvicorn
from fastapi import FastAPI, UploadFile
from PIL import Image
from torchvision import transforms

import convolva


def main(folder, port, best=None):
    model = convolva.load(folder)
    network, config = model.module, model.config
    layout = torch.channels_last if best else torch.contiguous_format
    network.to(memory_format=layout)
    prepare = transforms.Compose(
        [transforms.Resize(config.shape[1:]), transforms.ToTensor(), transforms.Normalize(config.mean, config.std)]
    )
    turn = threading.Semaphore(os.cpu_count()) if best else nullcontext()
    if best:
        torch.set_num_threads(1)
    app = FastAPI()

    @app.get("/health")
    def health():
        return {}

    @app.post("/predict")
    def predict(image: UploadFile):
        with turn, torch.inference_mode(), torch.autocast("cpu", enabled=bool(best)):
            inputs = prepare(Image.open(image.file).convert("RGB"))[None].to(memory_format=layout)
            score, index = (network(inputs)[0].float() * config.calibration[0]).softmax(0).max(0)
        return {"image": image.filename, "label": config.names[index], "score": score.item()}

    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning", access_log=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
