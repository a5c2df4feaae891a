//! A map for the rules' tables, whose evictions must leave a gap.

use std::hash::Hash;

use lru::LruCache;

/// A map of limited size that hands back what it evicts, so that the loss can be reported.
pub struct BoundedMap<K, V> {
    entries: LruCache<K, V>,
    capacity: usize,
}

impl<K: Eq + Hash, V> BoundedMap<K, V> {
    pub fn new(capacity: usize) -> Self {
        // `LruCache::new` would allocate the whole capacity for every sandbox.
        BoundedMap {
            entries: LruCache::unbounded(),
            capacity,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.peek(key)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.entries.peek_mut(key)
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.entries.pop(key)
    }

    /// Returns the oldest value if it had to make room.
    #[must_use]
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        self.entries.put(key, value);
        if self.entries.len() <= self.capacity {
            return None;
        }
        self.entries.pop_lru().map(|(_, evicted)| evicted)
    }
}
