//! A writer and a reader around a simulated stream.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use opgate_event::{Doc, DocBuilder, Event, EventId, Op, Recipients};
use tokio::time::Instant;

use super::{Choice, Links, Offers, ReaderLink, Ticket};
use crate::{Name, Queue, log::PendingBatch};

fn batch(number: u64, bytes: usize) -> PendingBatch {
    let document =
        DocBuilder::new().with("x".repeat(bytes), Doc::from(DocBuilder::new().finish()).value()).finish().into();
    let event = Event { document: Some(document), ..Event::new(EventId(number.into()), Op::Insert, Arc::default()) };
    PendingBatch::cut(vec![event]).remove(0)
}

fn numbers(events: &[Event]) -> Vec<u64> {
    events.iter().map(|event| event.id.0 as u64).collect()
}

fn message(numbers: &[u64]) -> Bytes {
    format!("{numbers:?}").into()
}

fn queue() -> Queue {
    Queue::Changes(Name::stored("shop"))
}

/// Whatever the timing, the reader gets each batch once and in order. And at every moment, what a crash would repeat
/// (the stored messages after the cursor, and then all that is not confirmed) runs on to the end with no hole.
#[test]
fn each_batch_is_read_once_and_a_crash_would_lose_none() {
    for seed in 0..200 {
        let (mut random, links, mut now) = (fastrand::Rng::with_seed(seed), Links::default(), Instant::now());
        let (reader, mut offers) = (links.open(&queue(), 0), Offers::new(links.clone(), queue(), true, 0));
        let (mut stream, mut to_store) = (Vec::<Vec<u64>>::new(), VecDeque::new());
        let (mut written, mut confirmed, mut read, mut cursor) = (0, 0, 0, 0);
        let (mut seen, mut finished, mut offered) = (Vec::new(), 0, 0);
        let mut in_hand = VecDeque::<(usize, Result<Arc<Ticket>, u64>)>::new();
        for _ in 0..2000 {
            now += Duration::from_millis(random.u64(..20));
            match random.u8(..7) {
                0 | 1 if !to_store.is_empty() => {
                    let (unfinished, own): (Option<super::offers::Unfinished>, Vec<u64>) =
                        to_store.pop_front().unwrap();
                    unfinished.iter().for_each(|it| it.will_be_stored(stream.len() as u64, &[message(&own)]));
                    stream.push(own);
                    unfinished.iter().for_each(|it| it.is_stored(stream.len() as u64));
                }
                0 | 1 => {
                    let (next, is_overdue) = (batch(written, 1), offers.is_overdue(now));
                    confirmed = offers.first_open().unwrap_or(written);
                    if !is_overdue && offers.choose(&next, stream.len() as u64, now) == Choice::Offer {
                        offers.offer(next, 1, (written, stream.len() as u64), now);
                        offered += 1;
                    } else {
                        to_store.extend(
                            offers
                                .end()
                                .into_iter()
                                .map(|it| (numbers(it.batch.events()), it))
                                .map(|(own, it)| (Some(it), own)),
                        );
                        to_store.push_back((None, vec![written]));
                    }
                    written += 1;
                }
                2..=4 => {
                    if let Some(taken) = reader.take() {
                        seen.extend(numbers(&taken.events));
                        in_hand.push_back((seen.len(), Ok(taken.ticket)));
                    } else if let Some(stored) = stream.get(read) {
                        read += 1;
                        if !reader.note_read(read as u64, &message(stored)) {
                            seen.extend(stored);
                        }
                        in_hand.push_back((seen.len(), Err(read as u64)));
                    }
                }
                _ => {
                    for (end, receipt) in in_hand.drain(..random.usize(..3).min(in_hand.len())) {
                        cursor = cursor.max(receipt.as_ref().map_or_else(|sequence| *sequence, |it| it.sequence()));
                        receipt.iter().for_each(|ticket| ticket.finish());
                        finished = end as u64;
                    }
                }
            }
            let mut next = None;
            for number in stream[cursor as usize..].iter().flatten().copied().chain(confirmed..written) {
                assert!(
                    number <= next.unwrap_or(finished),
                    "seed {seed}: a crash would skip the batch before {number}"
                );
                next = Some(number + 1);
            }
            assert_eq!(next.unwrap_or(finished), written, "seed {seed}");
        }
        assert!(seen.iter().copied().eq(0..seen.len() as u64) && offered > 10 && stream.len() > 1, "seed {seed}");
    }
}

#[test]
fn another_writers_message_is_never_taken_for_a_repeat() {
    let (links, now) = (Links::default(), Instant::now());
    let (reader, mut offers) = (links.open(&queue(), 1), Offers::new(links, queue(), false, 0));
    assert_eq!(offers.choose(&batch(0, 1), 1, now), Choice::Offer);
    offers.offer(batch(0, 1), 1, (0, 1), now);
    reader.take().unwrap();
    offers.end()[0].will_be_stored(1, &[message(&[0])]);
    assert!(!reader.note_read(2, &message(&[0, 1])));
}

#[test]
fn a_reader_that_stands_still_is_waited_for_once() {
    let (links, start, full) = (Links::default(), Instant::now(), batch(0, 200_000));
    let (_reader, mut offers) = (links.open(&queue(), 1), Offers::new(links, queue(), true, 0));
    let choices = [0, 100, 200, 300, 60_000].map(|ms| offers.choose(&full, 2, start + Duration::from_millis(ms)));
    assert_eq!(choices, [Choice::Wait, Choice::Wait, Choice::Store, Choice::Store, Choice::Store]);
}

/// Offers a scan's batch and then a change, which the reader takes and does not finish.
fn during_a_scan(is_shared: bool, start: Instant) -> (Offers, ReaderLink, Arc<Ticket>) {
    let links = Links::default();
    let (reader, mut offers) = (links.open(&queue(), 1), Offers::new(links, queue(), is_shared, 0));
    let mut read = batch(0, 1);
    read.events_mut()[0].recipients = Some(Arc::new(Recipients { job: "scan".to_owned(), ..Recipients::default() }));
    for (after, batch) in (0..).zip([read, batch(1, 1)]) {
        assert_eq!(offers.choose(&batch, 1, start), Choice::Offer);
        offers.offer(batch, 1, (after, 1), start);
    }
    let [read, _] = [(); 2].map(|()| reader.take().unwrap().ticket);
    (offers, reader, read)
}

#[test]
fn a_scan_gets_more_time_until_it_is_finished_or_flushed_unless_other_queues_wait() {
    let start = Instant::now();
    let due_ms = |is_shared, change: fn(&mut Offers, &Ticket)| {
        let (mut offers, _reader, read) = during_a_scan(is_shared, start);
        change(&mut offers, &read);
        assert!(!offers.is_overdue(start));
        (offers.deadline().unwrap() - start).as_millis()
    };
    assert_eq!(due_ms(false, |_, _| {}), 4500);
    assert_eq!(due_ms(false, |_, read| read.finish()), 1500);
    assert_eq!(due_ms(false, |offers, _| offers.flush()), 1500);
    assert_eq!(due_ms(true, |_, _| {}), 200);
}

#[test]
fn a_scan_does_not_make_changes_wait_for_room() {
    let start = Instant::now();
    let at = |ms| start + Duration::from_millis(ms);
    let (mut offers, reader, _) = during_a_scan(false, start);
    offers.offer(batch(2, 2 << 20), 1, (2, 1), start);

    assert_eq!([2000, 2050].map(|ms| offers.choose(&batch(3, 1), 1, at(ms))), [Choice::Wait, Choice::Wait]);
    assert_eq!(offers.deadline(), Some(at(2250)));

    reader.take().unwrap();
    assert_eq!(offers.choose(&batch(3, 1), 1, at(2060)), Choice::Offer);
    assert_eq!(offers.deadline(), Some(at(4500)));

    // Short waits add up.
    offers.offer(batch(3, 2 << 20), 1, (3, 1), at(2060));
    assert_eq!(offers.choose(&batch(4, 1), 1, at(3000)), Choice::Wait);
    assert_eq!(offers.deadline(), Some(at(3190)));
}
