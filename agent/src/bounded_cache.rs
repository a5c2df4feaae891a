//! A bounded cache with two generations: when the current one is full, the previous one is dropped.

use std::borrow::Borrow;
use std::hash::Hash;

use foldhash::HashMap;

/// Holds at least the `capacity` entries inserted last, and at most twice as many.
#[derive(Debug)]
pub struct BoundedCache<K, V> {
    current: HashMap<K, V>,
    previous: HashMap<K, V>,
    capacity: usize,
}

impl<K: Eq + Hash, V> BoundedCache<K, V> {
    pub fn new(capacity: usize) -> Self {
        BoundedCache {
            current: HashMap::default(),
            previous: HashMap::default(),
            capacity,
        }
    }

    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.current.get(key).or_else(|| self.previous.get(key))
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let previous = self.previous.remove(key);
        self.current.remove(key).or(previous)
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.rotate_if_full();
        self.current.insert(key, value);
    }

    /// Returns the cached value, or else makes and caches one.
    pub fn get_or_try_insert_with<E>(
        &mut self,
        key: K,
        make: impl FnOnce() -> Result<V, E>,
    ) -> Result<V, E>
    where
        V: Clone,
    {
        if let Some(value) = self.get(&key) {
            return Ok(value.clone());
        }
        make().inspect(|value| self.insert(key, value.clone()))
    }

    /// Returns the value for a key, making it if need be, and marks it as the latest inserted.
    pub fn touch_or_insert_with(&mut self, key: &K, make: impl FnOnce() -> V) -> &mut V
    where
        K: Clone,
    {
        let is_current = self.current.contains_key(key);
        let earlier = if is_current {
            None
        } else {
            self.previous.remove(key)
        };
        if !is_current {
            self.rotate_if_full();
        }
        self.current
            .entry(key.clone())
            .or_insert_with(|| earlier.unwrap_or_else(make))
    }

    fn rotate_if_full(&mut self) {
        if self.current.len() >= self.capacity {
            std::mem::swap(&mut self.current, &mut self.previous);
            self.current.clear();
        }
    }

    pub fn retain(&mut self, keep: impl Fn(&K) -> bool) {
        self.current.retain(|key, _| keep(key));
        self.previous.retain(|key, _| keep(key));
    }

    pub fn is_empty(&self) -> bool {
        self.current.is_empty() && self.previous.is_empty()
    }

    pub fn clear(&mut self) {
        self.current.clear();
        self.previous.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_latest_and_forgets_the_rest() {
        let mut cache = BoundedCache::new(10);
        for n in 0..1000 {
            cache.insert(n, n);
        }
        assert!((990..1000).all(|n| cache.get(&n) == Some(&n)));
        assert!((0..980).all(|n| cache.get(&n).is_none()));
    }
}
