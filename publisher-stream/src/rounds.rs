//! Which of a call's messages may be sent together. No I/O.
//!
//! A channel is something that keeps its own messages in order, such as a key in a Kafka topic. A message that must
//! follow one in another channel waits for that one's ack, and so goes in a later round.

use std::{collections::HashMap, hash::Hash};

use opgate_config::OrderBy;
use opgate_event::Event;

/// Takes each message's event and channel, and returns the indexes of each round's messages. A message follows the
/// earlier ones of its document, of its value of `order_by` and of its channel.
pub fn rounds<'e, C: Copy + Eq + Hash>(
    messages: impl Iterator<Item = (&'e Event, C)>,
    order_by: Option<&OrderBy>,
) -> Vec<Vec<usize>> {
    let mut rounds: Vec<Vec<usize>> = Vec::new();
    let mut documents = HashMap::<u64, (usize, C)>::with_capacity(messages.size_hint().0);
    // Only the channels that have got past the first round are listed.
    let (mut values, mut channels) = (HashMap::<String, (usize, C)>::new(), HashMap::<C, usize>::new());
    for (at, (event, channel)) in messages.enumerate() {
        let of_document = documents.entry(event.document_hash()).or_insert((0, channel));
        let value = order_by.and_then(|order_by| order_by.value(event));
        let of_value = value.map(|value| values.entry(value).or_insert((0, channel)));
        let after = |(round, its_channel): (usize, C)| round + usize::from(its_channel != channel);
        let round = after(*of_document).max(of_value.as_deref().copied().map_or(0, after));
        let round = round.max(channels.get(&channel).copied().unwrap_or(0));
        *of_document = (round, channel);
        if let Some(of_value) = of_value {
            *of_value = (round, channel);
        }
        if round > 0 {
            channels.insert(channel, round);
        }
        rounds.resize_with(rounds.len().max(round + 1), Vec::new);
        rounds[round].push(at);
    }
    rounds
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;
    use opgate_event::{EventId, Op, Template};

    use super::*;

    #[test]
    fn a_message_goes_in_the_first_round_that_keeps_its_document_its_value_and_its_channel_in_order() {
        let (mut random, order_by) = (fastrand::Rng::with_seed(1), OrderBy(Template::parse("{document.v}").unwrap()));
        for channels in [1, 3, 30, i32::MAX] {
            let changes =
                Vec::from_iter((0..300).map(|_| (random.i32(0..40), random.i32(0..20), random.i32(0..channels))));
            let event = |&(id, v, _): &(i32, i32, i32)| Event {
                key: Some(rawdoc! {"_id": id}.into()),
                document: Some(rawdoc! {"v": v}.into()),
                ..Event::new(EventId(1), Op::Replace, Default::default())
            };
            let events = Vec::from_iter(changes.iter().map(event));
            let messages = events.iter().zip(changes.iter().map(|change| change.2));
            let mut round_of = vec![usize::MAX; events.len()];
            for (round, messages) in rounds(messages, Some(&order_by)).iter().enumerate() {
                messages.iter().for_each(|at| round_of[*at] = round);
            }
            for (at, own) in changes.iter().enumerate() {
                let earlier = changes[..at].iter().zip(&round_of);
                let followed = earlier.filter(|(other, _)| other.0 == own.0 || other.1 == own.1 || other.2 == own.2);
                let first = followed.map(|(other, round)| round + usize::from(other.2 != own.2)).max();
                assert_eq!(round_of[at], first.unwrap_or(0));
            }
        }
    }
}
