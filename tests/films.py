"""Small videos, as encoders write them."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image


def pictures(count, size=(64, 48)):
    """Smooth and all different, with no symmetry."""
    rng = np.random.default_rng(0)
    coarse = (Image.fromarray(rng.integers(256, size=(3, 4, 3), dtype=np.uint8)) for _ in range(count))
    return [np.asarray(one.resize(size, Image.Resampling.BICUBIC)) for one in coarse]


def film(path, frames, codec="libx264", layout="yuv420p", times=None, turn=None, sound=0, muxing=None, **options):
    """At 25 frames a second, or at these `times`. `turn` is degrees anticlockwise and a flip, and `sound` seconds."""
    with av.open(path, "w", container_options=muxing) as container:
        stream = container.add_stream(codec, 25, options=options)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *frames[0].shape[:2], layout
        if times:
            context.time_base = Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        audio = container.add_stream("aac", 8000, layout="mono") if sound else None
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else layout)
            frame.pts, frame.time_base = (
                (round(1000 * times[index]), Fraction(1, 1000)) if times else (index, Fraction(1, 25))
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
    return path


def decoded(path):
    """Each frame's time and pixels, by PyAV alone."""
    with av.open(path) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
