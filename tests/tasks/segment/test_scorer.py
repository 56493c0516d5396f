"""Against pycocotools, given only what `predict --json` prints."""

import mask_cases
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from convolva.tasks.segment.scorer import SegmentScorer


@pytest.mark.parametrize("seed", range(3))
def test_the_figures_are_cocoevals(seed):
    config, samples, predictions = mask_cases.noisy("segment", 12, np.random.default_rng(seed))
    labels = [
        {"image_id": image, "category_id": "ab".index(name), "iscrowd": one.ignore, "area": 1}
        | {"segmentation": one.mask.region(96, 64).rle(96, 64)}
        for image, sample in enumerate(samples)
        for one in sample.instances
        for name in one.label or "ab"
    ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image, "height": 64, "width": 96} for image in range(12)],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [one | {"id": number} for number, one in enumerate(labels, 1)],
    }
    truth.createIndex()
    found = [
        {"image_id": image, "category_id": "ab".index(one["label"]), "score": one["score"], "segmentation": one["mask"]}
        for image, result in enumerate(predictions.results(threshold=0))
        for one in result.json()["objects"]
    ]
    theirs = COCOeval(truth, truth.loadRes(found), "segm")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    ours = SegmentScorer.over(config.at(0), [predictions], samples).evaluate().metrics
    assert 0.05 < theirs.stats[1] < 0.95
    assert [ours["mAP50-95"], ours["mAP50"]] == pytest.approx(theirs.stats[:2])
    images = [one for one in theirs.evalImgs if one and one["aRng"] == theirs.params.areaRng[0]]
    right, wrong = (
        sum(((np.sign(i["dtMatches"][0]) == hit) & ~i["dtIgnore"][0].astype(bool)).sum() for i in images)
        for hit in (1, 0)
    )
    assert ours["threat_score"] == pytest.approx(right / (ours["labelled"] + wrong))
