import pytest

from seasonfl.utils.lru_cache import LRUCache


@pytest.fixture(autouse=True)
def cache_trainer_per_host(monkeypatch):
    """The hosts of an in-process federation share one process, and so one cache."""
    monkeypatch.setattr(LRUCache, "size", 8)
