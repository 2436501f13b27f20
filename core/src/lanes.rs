//! Lets one item per key through at a time, and keeps the others in arrival order.

use std::collections::{HashMap, VecDeque};

/// A key has a lane exactly while one of its items is out.
#[derive(Debug)]
pub(crate) struct Lanes<T>(HashMap<String, VecDeque<T>>);

/// An item that may have to wait for its key.
pub(crate) trait Keyed {
    fn key(&self) -> Option<&str>;
}

impl<T> Default for Lanes<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Keyed> Lanes<T> {
    /// Gives the item back if it may go now.
    pub(crate) fn enter(&mut self, item: T) -> Option<T> {
        let Some(key) = item.key() else { return Some(item) };
        if let Some(lane) = self.0.get_mut(key) {
            lane.push_back(item);
            return None;
        }
        self.0.insert(key.to_owned(), VecDeque::new());
        Some(item)
    }

    /// Ends the turn of the item that was out, and gives the next one its turn.
    pub(crate) fn leave(&mut self, key: &str) -> Option<T> {
        let next = self.0.get_mut(key)?.pop_front();
        if next.is_none() {
            self.0.remove(key);
        }
        next
    }

    /// The items behind the one that is out.
    pub(crate) fn followers(&mut self, key: &str) -> Option<&mut VecDeque<T>> {
        self.0.get_mut(key)
    }

    /// Takes every waiting item. The keys that are out stay out.
    pub(crate) fn take_waiting(&mut self) -> Vec<T> {
        self.0.values_mut().flat_map(std::mem::take).collect()
    }
}
