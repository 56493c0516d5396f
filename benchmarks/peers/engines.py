"""Other inference engines, each as a function from a batch to its logits. Conversions are kept in a folder."""

import copy
import os
import subprocess
import warnings
import zlib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if find_spec("openvino_telemetry"):  # without it, neither OpenVINO nor NNCF can send anything
    raise SystemExit("Uninstall openvino-telemetry first.")


def pytorch(network, x, stem, reduced):
    dtype = torch.bfloat16 if reduced else torch.float32
    network = copy.deepcopy(network).to(dtype, memory_format=torch.channels_last)
    x = x.to(dtype, memory_format=torch.channels_last)
    return lambda: network(x)


def _onnx(network, x, stem):
    path = Path(f"{stem}.onnx")
    if not path.exists():
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(network, (x[:1],), path, input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False)
    return path


def _openvino(path, x, **settings):
    import openvino as ov

    core, threads = ov.Core(), torch.get_num_threads()
    model = core.read_model(path)
    model.reshape(list(x.shape))
    settings |= {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    request, array = core.compile_model(model, "CPU", settings).create_infer_request(), x.numpy()
    return lambda: torch.from_numpy(request.infer([array], share_inputs=True, share_outputs=True)[0])


def openvino(network, x, stem, reduced):
    """`reduced` is its default precision, which is bfloat16 where the processor has it."""
    return _openvino(_onnx(network, x, stem), x, **({} if reduced else {"INFERENCE_PRECISION_HINT": "f32"}))


def openvino_int8(network, x, stem, calibration):
    """Quantised after training by NNCF, with its defaults, on a batch of `calibration` images."""
    path = Path(f"{stem}.int8.{zlib.crc32(calibration.numpy()):08x}.xml")
    if not path.exists():
        import nncf
        import openvino as ov

        model, images = ov.Core().read_model(_onnx(network, x, stem)), calibration.numpy()[:, None]
        quantised = nncf.quantize(model, nncf.Dataset(list(images)), subset_size=len(images))
        ov.save_model(quantised, path, compress_to_fp16=False)
    return _openvino(path, x)


def onnx_runtime(network, x, stem, reduced):
    """It has float32 alone on a CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, not within one
    session, feed = onnxruntime.InferenceSession(_onnx(network, x, stem), options), {"x": x.numpy()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def ncnn(network, x, stem, reduced):
    """It has no batches, so it takes the images one by one. `reduced` lets it store and multiply in bfloat16."""
    import ncnn

    if not Path(f"{stem}.ncnn.bin").exists():
        with warnings.catch_warnings(action="ignore"):
            torch.jit.trace(network, x[:1]).save(f"{stem}.pt")
        converter = Path(find_spec("pnnx").origin).with_name("pnnx")
        subprocess.run([converter, f"{stem}.pt", "fp16=0"], check=True, capture_output=True, cwd=stem.parent)
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_bf16_storage = torch.get_num_threads(), reduced
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = False
    net.load_param(f"{stem}.ncnn.param")
    net.load_model(f"{stem}.ncnn.bin")

    def one(image):
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image))
            return np.array(extractor.extract("out0")[1])

    return lambda: torch.from_numpy(np.stack([one(image) for image in x.numpy()]))
