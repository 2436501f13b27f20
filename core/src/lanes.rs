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

    /// Takes every waiting item, in an order that a simulation can repeat. The keys that are out stay out.
    pub(crate) fn take_waiting(&mut self) -> Vec<T> {
        let mut lanes: Vec<_> = self.0.iter_mut().collect();
        lanes.sort_unstable_by_key(|(key, _)| *key);
        lanes.into_iter().flat_map(|(_, lane)| std::mem::take(lane)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    impl Keyed for (Option<String>, u32) {
        fn key(&self) -> Option<&str> {
            self.0.as_deref()
        }
    }

    #[test]
    fn each_key_has_one_item_out_and_the_rest_in_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            // Each key's items, with the one that is out in front.
            let (mut lanes, mut model) = (Lanes::default(), BTreeMap::<String, VecDeque<_>>::new());
            for number in 0..100 {
                let key = rng.u8(..8).to_string();
                let line = model.entry(key.clone()).or_default();
                if rng.u8(..5) < 3 {
                    line.push_back((Some(key.clone()), number));
                    assert_eq!(lanes.enter((Some(key), number)).is_some(), line.len() == 1);
                } else {
                    line.pop_front();
                    assert_eq!(lanes.leave(&key).as_ref(), line.front());
                }
                assert!(lanes.enter((None, number)).is_some());
            }
            assert_eq!(lanes.0.len(), model.values().filter(|line| !line.is_empty()).count());
            let waiting: Vec<_> = model.into_values().flat_map(|line| line.into_iter().skip(1)).collect();
            assert_eq!(lanes.take_waiting(), waiting);
        }
    }
}
