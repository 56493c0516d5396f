import pytest

from convolva.inference.backend import Backend
from convolva.report.run_record import Epoch
from convolva.tasks.options import Options
from convolva.training.checkpoint import Checkpoint
from convolva.training.preparing import set_up
from convolva.training.process_group import ProcessGroup
from convolva.training.run import Clock, TrainingRun
from convolva.training.validator import Validator


@pytest.mark.parametrize(
    ("leads", "kept"), [([-0.1], True), ([0.05], True), ([0.25], False), ([0.25, 0.05], False)], ids=str
)
def test_the_later_epoch_is_kept_unless_an_earlier_one_leads_by_more_than_chance(shapes, tmp_path, leads, kept):
    start = Checkpoint(Options(model="lenet", val=0.5))  # an untrained network's accuracy has a standard error of 0.07
    run = TrainingRun(tmp_path, start, Backend("cpu", "fast"), ProcessGroup(), Clock(), show=False)
    setup = set_up(shapes, run)
    validator = Validator(setup, run.backend)
    new = Epoch(9, {}, validator.validate(setup.network.eval()), 0, 0)
    earlier = [Epoch(1, {}, {"loss": 0, "accuracy": new.val["accuracy"] + lead}, 0, 0) for lead in leads]
    assert validator.keeps(new, earlier) == kept
