"""Poses, video and tracking as a user runs them, scored without Convolva: python video.py DATA SCRATCH [PART...]

DATA holds `flies`, `openfield` and `videos`. The parts are flies, speed, length (which uses the model of speed) and
crossing.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw
from processes import TUNED_MALLOC
from segmentation import convolva, trained

HERE = Path(__file__).parent


def answers(*arguments):
    printed, seconds, memory = convolva("predict", *arguments, "--json")
    return list(map(json.loads, printed.splitlines())), seconds, memory


def flies(data, scratch):
    """A hundred frames of the first two thirds to learn from, and the last third to score."""
    import sleap_io
    from scipy.optimize import linear_sum_assignment

    labels = sleap_io.load_slp(data / "flies/clip.slp", open_videos=False)
    labels.videos[0].replace_filename(str((data / "flies/clip.mp4").resolve()), open=False)
    frames, names = sorted(labels.labeled_frames, key=lambda one: one.frame_idx), labels.skeleton.node_names
    for split, some in {"train": frames[:1000:10], "test": frames[1000:]}.items():
        sleap_io.save_slp(sleap_io.Labels(some), str(scratch / f"flies-{split}.slp"))
    trained(scratch / "flies-train.slp", scratch / "flies", "pose")
    print(convolva("eval", scratch / "flies", scratch / "flies-test.slp")[0])

    found, seconds, _ = answers(scratch / "flies", data / "flies/clip.mp4", "--track")
    errors, both, identities = [], 0, []
    for frame, answer in zip(frames[1000:], found[1000:], strict=True):
        truth = np.array([one.numpy() + 0.5 for one in sorted(frame.instances, key=lambda one: one.track.name)])
        points = np.array([[one["points"][name] for name in names] for one in answer["objects"]]).reshape(
            -1, len(names), 2
        )
        apart = np.linalg.norm(truth[:, None] - points, axis=-1)
        pairs = list(zip(*linear_sum_assignment(np.nanmean(apart, -1)), strict=True))
        errors += [apart[pair] for pair in pairs]
        both += len(points) == 2 and all(np.nanmean(apart[pair]) < 20 for pair in pairs)
        identities += [(fly, answer["objects"][row]["id"]) for fly, row in pairs]
    print(f"flies: mean error {np.nanmean(errors):.2f} pixels; exactly both in {both / 500:.1%} of the frames")
    print(f"  pairs of a fly and an id: {len(set(identities))}. {len(found) / seconds:.0f} frames a second")


def speed(data, scratch):
    model, video = scratch / "openfield", data / "videos/openfield.mp4"
    if not model.is_dir():
        trained(data / "openfield", model, "landmarks")
    answers(model, video, "--every", 1000)  # which fills the code cache
    found, seconds, _ = answers(model, video)
    print(f"Convolva: {seconds:.1f} s for {len(found):,} frames, which play for {found[-1]['time']:.1f} s")
    for precision in ("float32", "bfloat16"):
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, HERE / "peers/video_loop.py", model, video, precision],
            check=True,
            env=os.environ | TUNED_MALLOC,
        )
        print(f"PyAV and PyTorch in {precision}: {time.perf_counter() - began:.1f} s")
    (stills := scratch / "stills").mkdir(exist_ok=True)
    with av.open(video) as container:
        for number, frame in enumerate(container.decode(video=0)):
            if number % 100 == 0:
                frame.to_image().save(stills / f"{number:05}.png")
    pairs = list(zip(found[::100], answers(model, stills)[0], strict=True))
    same = sum(all(frame[key] == still[key] for key in ("points", "scores")) for frame, still in pairs)
    print(f"The same answer as for a PNG: {same} of {len(pairs)} frames")


def length(data, scratch):
    """The first 300 frames, once and ten times over, with every output."""
    for times in (1, 10):
        with av.open(data / "videos/openfield.mp4") as source:
            images = [frame.to_image() for _, frame in zip(range(300), source.decode(video=0), strict=False)]
        film(scratch / "long.mp4", images * times)
        files = "--csv", scratch / "long.csv", "--draw", scratch / "drawn", "--report", scratch / "long.html"
        for extra in ((), files):
            found, seconds, memory = answers(scratch / "openfield", scratch / "long.mp4", *extra)
            print(f"{len(found):,} frames{', drawn and reported' * bool(extra)}: {seconds:.1f} s, {memory:.2f} GB")


def film(path, images):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "veryfast"})
        for index, image in enumerate(images):
            if not index:
                stream.codec_context.width, stream.codec_context.height = image.size
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())


def scene(seed, count=50, size=(480, 320)):
    """Frames, with their boxes, of discs and squares that come in at one side and go out at another."""
    rng, half = np.random.default_rng(seed), np.array(size) / 2
    headings = np.exp(2j * np.pi * rng.random(count))
    velocities = np.c_[headings.real, headings.imag] * rng.uniform(2, 6, (count, 1))
    middles, radii = half + rng.uniform(-0.6, 0.6, (count, 2)) * half, rng.uniform(11, 18, count)
    times, colours = rng.uniform(200, 700, count), rng.integers(90, 256, (count, 3)).tolist()
    backdrop = Image.fromarray(rng.integers(10, 70, (4, 6, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    for now in range(900):
        canvas, boxes = ImageDraw.Draw(image := backdrop.copy()), []
        for one, centre in enumerate(middles + velocities * (now - times)[:, None]):
            box, kind = np.r_[centre - radii[one], centre + radii[one]], ("disc", "square")[one % 2]
            if np.prod(np.ptp((seen := box.clip(0, size * 2)).reshape(2, 2), 0)) > radii[one] ** 2:
                boxes.append((kind, *seen))
            (canvas.rectangle if one % 2 else canvas.ellipse)(box.tolist(), tuple(colours[one]))
        yield image, boxes


def crossing(data, scratch):
    (folder := scratch / "crossing-train").mkdir(exist_ok=True)
    rows = ["image,label,xmin,ymin,xmax,ymax"]
    for seed in (100, 101, 102):
        for now, (image, boxes) in enumerate(scene(seed)):
            if now % 20 == 0 and boxes:
                image.save(folder / f"{seed}-{now}.png")
                rows += [",".join(map(str, (f"{seed}-{now}.png", *box))) for box in boxes]
    (folder / "labels.csv").write_text("\n".join(rows))
    if not (scratch / "crossing").is_dir():
        trained(folder, scratch / "crossing", "detect")
    for seed in range(5):
        film(scratch / "crossing.mp4", (image for image, _ in scene(seed)))
        found, *_ = answers(scratch / "crossing", scratch / "crossing.mp4", "--track")
        print(f"seed {seed}: {len({one['id'] for answer in found for one in answer['objects']})} ids for 50 objects")


if __name__ == "__main__":
    data, scratch = map(Path, sys.argv[1:3])
    scratch.mkdir(parents=True, exist_ok=True)
    for part in sys.argv[3:] or ("flies", "speed", "length", "crossing"):
        globals()[part](data, scratch)
