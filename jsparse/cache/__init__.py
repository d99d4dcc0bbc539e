"""A cache of hot rows on the JAX device, for an embedding table that lives in a store."""

from jsparse.cache._array_store import ArrayStore
from jsparse.cache._cache import EmbeddingCache
from jsparse.cache._redis_store import RedisStore
from jsparse.cache._stats import CacheStats
from jsparse.cache._store import Store, StoreError

__all__ = ["ArrayStore", "CacheStats", "EmbeddingCache", "RedisStore", "Store", "StoreError"]
