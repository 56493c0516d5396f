"""Arrays that are mapped from the cache."""

import os
from pathlib import Path

import numpy as np
import pytest

from convolva.host.cache import Cache
from convolva.kernels.operations.array_cache import ArrayCache

ARRAYS = np.arange(16, dtype=np.float32).reshape(2, 8), np.ones(1, np.int32), np.zeros(20, np.float32)


@pytest.fixture
def cache(tmp_path):
    return ArrayCache(Cache(str(tmp_path), limit=1000))


def contents(arrays):
    return [array.tobytes() for array in arrays]


def test_arrays_come_back_aligned_and_read_only(cache):
    assert cache.get("key") is None
    cache.put("key", ARRAYS)
    arrays = cache.get("key").arrays
    assert contents(arrays) == contents(ARRAYS)
    assert not any(array.ctypes.data % 64 or array.flags.writeable for array in arrays)


def test_the_fingerprint_is_of_the_key_and_the_content(cache):
    def fingerprint(key, arrays):
        cache.put(key, arrays)
        return cache.get(key).fingerprint

    assert fingerprint("key", ARRAYS) == fingerprint("key", ARRAYS) != fingerprint("other", ARRAYS)
    assert fingerprint("key", ARRAYS) != fingerprint("key", [-array for array in ARRAYS])


def test_no_damage_gives_other_arrays(cache):
    cache.put("key", ARRAYS)
    whole = (path := cache.files.path("key")).read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ bit]) + whole[i + 1 :] for i in range(len(whole)) for bit in (1, 4, 128)]
    for content in (*flipped, *(whole[:size] for size in range(0, len(whole), 8)), whole * 2, bytes(len(whole))):
        path.write_bytes(content)
        found = (mapped := cache.get("key")) and contents(mapped.arrays)
        del mapped
        assert found in (None, contents(ARRAYS))  # the gaps between the arrays do not matter


def test_a_file_under_another_name_is_not_believed(cache):
    cache.put("key", ARRAYS)
    cache.files.path("key").rename(cache.files.path("other"))
    assert cache.get("other") is None


def test_the_least_recently_used_go_and_what_is_mapped_stays_whole(cache):
    for age, key in enumerate("ab"):
        cache.put(key, ARRAYS)
        os.utime(cache.files.path(key), (age, age))
    mapped = cache.get("a")
    cache.put("c", ARRAYS)
    assert [cache.files.path(key).exists() for key in "abc"] == [True, False, True]
    cache.put("a", ARRAYS[:1])
    assert contents(mapped.arrays) == contents(ARRAYS)


def test_a_file_that_windows_keeps_does_not_save_older_ones(cache, monkeypatch):
    for age, key in enumerate("abcd"):
        cache.files.write(key, [bytes(600)])
        os.utime(cache.files.path(key), (age, age))
    unlink = Path.unlink

    def refusing(path):
        if path == cache.files.path("c"):
            raise PermissionError
        unlink(path)

    monkeypatch.setattr(Path, "unlink", refusing)
    cache.files.trim()
    assert [cache.files.path(key).exists() for key in "abcd"] == [False, False, True, True]
