import pytest

from convolva import inference


@pytest.mark.parametrize("cores", [1, 2, 5, 100])
@pytest.mark.parametrize("count", [0, 1, 3, 4, 200])
def test_every_item_is_worked_on_in_order(cores, count, monkeypatch):
    monkeypatch.setattr(inference, "thread_count", lambda: cores)
    batches = inference.in_batches(lambda batch, threads: batch, range(count), 3)
    assert [item for batch in batches for item in batch] == list(range(count))
