import numpy as np
import onnxruntime
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import batched_nms, box_iou

from convolva.tasks.detect.nms import AGREEMENT, FLOOR, nms


def crowd(seed, images, count):
    rng = np.random.default_rng(seed)
    low = rng.uniform(0, 40, (images, count, 2))
    boxes = np.concatenate([low, low + rng.uniform(15, 30, low.shape)], -1).astype(np.float32)
    return boxes, rng.random((images, count), np.float32) ** 3, rng.integers(3, size=(images, count))


@given(st.integers(0, 1000), st.integers(1, 3), st.integers(1, 80), st.integers(8, 40), st.sampled_from([np, torch]))
def test_both_forms_agree_with_torchvision(seed, images, count, limit, xp):
    arrays = crowd(seed, images, count)
    kept = nms(xp, *map(xp.asarray, arrays), 0.5, limit)
    for image in range(images):
        boxes, scores, classes = (torch.from_numpy(array[image]) for array in arrays)
        rows = batched_nms(boxes, scores, classes, 0.5)
        rows = rows[scores[rows] >= FLOOR][:limit]
        votes = (box_iou(boxes, boxes) > AGREEMENT) * (classes[:, None] == classes) * (scores >= FLOOR) * scores**2
        for ours, theirs in zip(kept, (votes @ boxes / votes.sum(1, True), scores, classes), strict=True):
            np.testing.assert_allclose(ours[image, : len(rows)], theirs[rows], atol=1e-4)
            assert not ours[image, len(rows) :].any()


@given(st.integers(0, 1000), st.sampled_from([np, torch]))
def test_of_nearly_identical_boxes_only_the_best_class_stays(seed, xp):
    boxes, scores, classes = crowd(seed, 2, 12)
    boxes += 100 * np.arange(12, dtype=np.float32)[:, None]
    twins = (
        np.hstack([boxes + 0.5, boxes]),
        np.hstack([scores / 2 + 0.1, scores + 0.2]),
        np.hstack([classes + 1, classes]),
    )
    apart, merged = (nms(xp, *map(xp.asarray, twins), 0.5, 30, across) for across in (1.0, 0.75))
    assert (apart[1] > 0).sum() == 48
    for ours, expected in zip(merged, nms(np, boxes, scores + 0.2, classes, 0.5, 30), strict=True):
        np.testing.assert_allclose(ours[:, :12], expected, atol=1e-3)
        assert not ours[:, 12:].any()


def test_it_exports_with_a_free_batch_size():
    class NMS(torch.nn.Module):
        def forward(self, boxes, scores, classes):
            return nms(torch, boxes, scores, classes, 0.5, 20, 0.6)

    example = tuple(map(torch.from_numpy, crowd(0, 2, 60)))
    free = [{0: torch.export.Dim.DYNAMIC}] * 3
    exported = torch.onnx.export(NMS().eval(), example, dynamic_shapes=free, verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    for images in (1, 7):
        arrays = crowd(images, images, 60)
        outputs = session.run(None, dict(zip(("boxes", "scores", "classes"), arrays, strict=True)))
        for theirs, ours in zip(outputs, nms(np, *arrays, 0.5, 20, 0.6), strict=True):
            np.testing.assert_allclose(theirs, ours, atol=1e-4)
