//! Judges a history. It believes effects and listed records, and nothing that the engine says of itself.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::history::{Event, History, NO_ID, Sent, Step};

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Judgement {
    pub lost: u64,
    pub duplicated: u64,
    pub reordered: u64,
    /// Effects beyond the first that an at-least-once promise allows.
    pub repeated: u64,
    /// Each broken promise, in a sentence that begins with the message's id.
    pub faults: Vec<String>,
}

impl Judgement {
    /// What a history that passed consists of, if it has any message.
    pub(crate) fn summary(&self, history: &History) -> Option<String> {
        let steps = [
            (Step::Published, "published"),
            (Step::Received, "received"),
            (Step::Started, "started"),
            (Step::Effect, "applied"),
            (Step::InReview, "in review"),
            (Step::Died, "workers killed"),
        ];
        let counts = steps.map(|(step, name)| (history.every(step).count(), name));
        let repeats = (self.repeated as usize, "of the effects repeats, which at-least-once allows");
        let counts = counts.into_iter().chain([repeats]).filter(|(count, _)| *count > 0);
        let parts: Vec<_> = counts.map(|(count, name)| format!("{count} {name}")).collect();
        (!history.sent.is_empty()).then(|| parts.join(", "))
    }
}

/// In a history that is `cut_short` messages had no chance to end, so only a record that never was is a loss.
pub(crate) fn judge(history: &History, cut_short: bool) -> Judgement {
    let mut judgement = Judgement::default();
    let mut lines = Lines::of(&history.sent);
    let (sent, mut ended) = (index(history), HashSet::new());
    for event in history.events().iter().filter(|event| matches!(event.step, Step::Effect | Step::Discarded))
    {
        let Some(message) = sent.get(&place(event)) else {
            judgement
                .faults
                .push(format!("{} ran on {}, where it was never published", event.id, event.queue));
            continue;
        };
        let (is_first, is_next) = (ended.insert(effect(message)), lines.finish(message));
        if event.step == Step::Discarded {
            continue;
        } else if !is_first && history.may_repeat {
            judgement.repeated += 1;
        } else if !is_first {
            judgement.duplicated += 1;
            judgement
                .faults
                .push(format!("{} took effect after it was already applied or discarded", event.id));
        } else if !is_next {
            judgement.reordered += 1;
            judgement.faults.push(format!("{} took effect ahead of an earlier message of its key", event.id));
        }
    }
    let is_lost = |Sent { id, .. }: &&Sent| {
        !cut_short || history.has(id, Step::Parked) && !history.has(id, Step::Examined)
    };
    for message in unfinished(history, Step::InReview).into_iter().filter(is_lost) {
        judgement.lost += 1;
        judgement.faults.push(format!("{} was confirmed, and is neither applied nor in review", message.id));
    }
    let expected: HashSet<_> = history.every(Step::Examined).map(place).collect();
    for record in history.every(Step::InReview).filter(|record| !expected.contains(&place(record))) {
        judgement.faults.push(format!("{} is in review as {}, and should not be", record.id, record.note));
    }
    judgement.faults.extend(early_acks(history));
    judgement
}

/// The confirmed messages whose effect has not happened, and that have not reached `review`.
pub(crate) fn unfinished(history: &History, review: Step) -> Vec<&Sent> {
    let sent = index(history);
    let applied = history.every(Step::Effect).filter_map(|event| sent.get(&place(event)));
    let applied: HashSet<_> = applied.map(|message| effect(message)).collect();
    let stopped: HashSet<_> =
        history.every(review).chain(history.every(Step::Discarded)).map(place).collect();
    let is_open = |message: &&Sent| {
        message.confirmed
            && !applied.contains(&effect(message))
            && !stopped.contains(&(message.queue.as_str(), message.id.as_str()))
    };
    history.sent.iter().filter(is_open).collect()
}

/// A worker may acknowledge a message only as often as it has made an outcome of it durable.
fn early_acks(history: &History) -> Vec<String> {
    let (mut outcomes, mut faults) = (HashMap::<_, i64>::new(), Vec::new());
    for event in history.events().iter().filter(|event| event.id != NO_ID) {
        let balance = outcomes.entry((event.worker, place(event))).or_default();
        match event.step {
            Step::Effect | Step::Committed | Step::Stored | Step::Sent | Step::Parked => *balance += 1,
            Step::Acking if *balance > 0 => *balance -= 1,
            Step::Acking => faults.push(format!("{} was acknowledged before it had an outcome", event.id)),
            _ => {}
        }
    }
    faults
}

fn index(history: &History) -> HashMap<(&str, &str), &Sent> {
    history.sent.iter().map(|message| ((message.queue.as_str(), message.id.as_str()), message)).collect()
}

fn place(event: &Event) -> (&str, &str) {
    (&event.queue, &event.id)
}

fn effect(message: &Sent) -> (&str, &str) {
    (&message.queue, &message.effect_key)
}

/// The ranks that each key has still to finish. A rank is a sequence number, or else a place in the
/// order of publishing.
#[derive(Default)]
struct Lines<'a> {
    ranks: HashMap<(&'a str, &'a str), u64>,
    open: HashMap<(&'a str, &'a str), BTreeSet<u64>>,
}

impl<'a> Lines<'a> {
    fn of(sent: &'a [Sent]) -> Self {
        let mut lines = Self::default();
        for (position, message) in (0..).zip(sent).filter(|(_, message)| message.confirmed) {
            let Some(key) = &message.key else { continue };
            let rank = lines.ranks.entry(effect(message)).or_insert(message.sequence.unwrap_or(position));
            lines.open.entry((&message.queue, key)).or_default().insert(*rank);
        }
        lines
    }

    /// Returns whether nothing of its key was still ahead of it.
    fn finish(&mut self, message: &'a Sent) -> bool {
        let (Some(key), Some(rank)) = (&message.key, self.ranks.get(&effect(message))) else { return true };
        let open = self.open.entry((&message.queue, key)).or_default();
        open.remove(rank);
        open.first().is_none_or(|first| first > rank)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::subsequence;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Messages of one key, published in the order of `ids`, and then these steps.
    fn history(ids: &[&str], steps: &[(&str, Step)]) -> History {
        let mut history = History::default();
        history.sent.extend(ids.iter().map(|&id| Sent {
            queue: "q".into(),
            id: id.into(),
            effect_key: id.to_lowercase(),
            key: Some("key".into()),
            sequence: None,
            confirmed: true,
        }));
        steps.iter().for_each(|&(id, step)| history.push(Event::new("q", id, step, "")));
        history
    }

    fn counts(history: &History) -> (u64, u64, u64, usize) {
        let Judgement { lost, duplicated, reordered, faults, .. } = judge(history, false);
        (lost, duplicated, reordered, faults.len())
    }

    #[test]
    fn a_workers_word_for_review_is_not_enough() {
        assert_eq!(counts(&history(&["a"], &[("a", Step::Parked)])), (1, 0, 0, 1));
        assert_eq!(counts(&history(&["a"], &[("a", Step::Examined), ("a", Step::InReview)])), (0, 0, 0, 0));
    }

    #[test]
    fn a_history_that_was_cut_short_loses_only_missing_records() {
        assert_eq!(judge(&history(&["a"], &[("a", Step::Parked)]), true).lost, 1);
        assert_eq!(judge(&history(&["a"], &[]), true), Judgement::default());
    }

    #[test]
    fn a_record_that_nobody_expects_is_a_fault() {
        assert_eq!(counts(&history(&["a"], &[("a", Step::InReview)])), (0, 0, 0, 1));
    }

    #[test]
    fn two_ids_share_one_effect() {
        assert_eq!(counts(&history(&["a", "A"], &[("A", Step::Effect)])), (0, 0, 0, 0));
        let mut twice = history(&["a", "A"], &[("a", Step::Effect), ("A", Step::Effect)]);
        assert_eq!(counts(&twice), (0, 1, 0, 1));
        twice.may_repeat = true;
        assert_eq!(judge(&twice, false), Judgement { repeated: 1, ..Judgement::default() });
    }

    #[test]
    fn a_record_blocks_its_key_until_it_is_discarded() {
        let (discard, apply) = (("a", Step::Discarded), ("b", Step::Effect));
        let in_review = [apply, ("a", Step::Examined), ("a", Step::InReview)];
        assert_eq!(counts(&history(&["a", "b"], &in_review)), (0, 0, 1, 1));
        assert_eq!(counts(&history(&["a", "b"], &[discard, apply])), (0, 0, 0, 0));
        assert_eq!(counts(&history(&["a", "b"], &[discard, apply, ("a", Step::Effect)])), (0, 1, 0, 1));
    }

    #[test]
    fn numbers_outrank_the_order_of_publishing() {
        let mut numbered = history(&["b", "a"], &[("b", Step::Effect), ("a", Step::Effect)]);
        assert_eq!(counts(&numbered), (0, 0, 0, 0));
        (numbered.sent[0].sequence, numbered.sent[1].sequence) = (Some(12), Some(11));
        assert_eq!(counts(&numbered), (0, 0, 1, 1));
    }

    #[test]
    fn an_early_ack_and_an_effect_from_nowhere_are_faults() {
        assert_eq!(counts(&history(&["a"], &[("a", Step::Effect), ("a", Step::Acking)])), (0, 0, 0, 0));
        assert_eq!(counts(&history(&["a"], &[("a", Step::Acking), ("a", Step::Effect)])), (0, 0, 0, 1));
        assert_eq!(counts(&history(&[], &[("a", Step::Effect)])), (0, 0, 0, 1));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn it_counts_as_the_definitions_say(
            applied in subsequence(vec!["a", "a", "b", "c", "c", "d", "e"], 0..=7).prop_shuffle(),
        ) {
            let ids = ["a", "b", "c", "d", "e"];
            let first = |id| applied.iter().position(|&other| other == id);
            let lost = ids.iter().filter(|&&id| first(id).is_none()).count();
            let overtook = |&&id: &&&'static str| first(id).is_some_and(|at| {
                ids.iter().any(|&earlier| earlier < id && first(earlier).is_none_or(|other| other > at))
            });
            let (doubled, reordered) = (applied.len() + lost - ids.len(), ids.iter().filter(overtook).count());
            let steps: Vec<_> = applied.iter().map(|&id| (id, Step::Effect)).collect();
            let expected = (lost as u64, doubled as u64, reordered as u64, lost + doubled + reordered);
            prop_assert_eq!(counts(&history(&ids, &steps)), expected);
        }
    }
}
