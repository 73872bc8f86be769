//! Groups the addresses of a call's events into requests, and writes their bodies and ids. No I/O.

use std::collections::HashMap;

use opgate_debezium::Encoder;
use opgate_event::{
    Event,
    json::{self, Format},
};
use opgate_http::has_body;
use smallvec::smallvec;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use crate::{
    Few,
    destination::{Address, Addresses},
};

pub struct Request<'a> {
    pub address: &'a Address,
    pub parts: Few<Part<'a>>,
}

/// An event in a request.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    /// Its position in the call.
    pub event: usize,
    /// Which of the event's requests this is.
    pub ordinal: usize,
    /// Sent in place of the event's JSON.
    pub body: Option<&'a [u8]>,
}

/// Events with one key must stay in order: those of a document, or with `order_by` all of a call's.
pub type OrderKey = fn(&Event) -> u64;

/// When the requests are sent one after another, each document's events arrive in order.
pub fn group<'a>(
    events: &[Event],
    addresses: &'a [Addresses<'_>],
    batched: bool,
    order_key: OrderKey,
) -> Few<Request<'a>> {
    let parts = addresses.iter().enumerate().flat_map(|(event, addresses)| {
        let addresses = addresses.as_deref().unwrap_or_default().iter();
        addresses
            .map(move |(ordinal, address)| (Part { event, ordinal: *ordinal, body: address.body.as_deref() }, address))
    });
    let Some((_, first)) = parts.clone().next() else { return Few::new() };
    if !batched {
        return parts.map(|(part, address)| Request { address, parts: smallvec![part] }).collect();
    }
    let is_first = |address: &Address| std::ptr::eq(address, first) || address.batch_key() == first.batch_key();
    if has_body(&first.method) && parts.clone().all(|(part, address)| part.ordinal == 0 && is_first(address)) {
        return smallvec![Request { address: first, parts: parts.map(|(part, _)| part).collect() }];
    }

    let mut requests: Few<Request> = Few::new();
    let (mut latest_to, mut latest_of) = (HashMap::new(), HashMap::new());
    for (part, address) in parts {
        let previous = latest_of.entry(order_key(&events[part.event])).or_insert(0);
        // Do not join a request that is sent before the document's previous one, or its events would be reordered.
        let joinable =
            |at: &usize| *at >= *previous && has_body(&address.method) && requests[*at].parts.len() < events.len();
        *previous = latest_to.get(&address.batch_key()).copied().filter(joinable).unwrap_or_else(|| {
            latest_to.insert(address.batch_key(), requests.len());
            requests.push(Request { address, parts: Few::new() });
            requests.len() - 1
        });
        requests[*previous].parts.push(part);
    }
    requests
}

impl Request<'_> {
    /// A hash of the sink and the request's events, so a retry has the same id and no other request does.
    pub fn id(&self, sink: &str, events: &[Event]) -> u128 {
        let link = |chain: u128, part: &Part| {
            let linked = [chain.to_le_bytes(), events[part.event].id.0.to_le_bytes()];
            xxh3_128_with_seed(linked.as_flattened(), part.ordinal as u64)
        };
        self.parts.iter().fold(xxh3_128(sink.as_bytes()), link)
    }
}

/// The one part's body, or with `batched` an array.
pub fn body(parts: &[Part], events: &[Event], format: Format, debezium: Option<&Encoder>, batched: bool) -> Vec<u8> {
    // JSON is rarely a quarter larger than its BSON, so the buffer seldom has to move.
    let mut body = Vec::with_capacity(parts.iter().map(|part| events[part.event].size() * 5 / 4).sum());
    for part in parts {
        if batched {
            body.push(if body.is_empty() { b'[' } else { b',' });
        }
        match part.body {
            Some(own) => body.extend_from_slice(own),
            None if let Some(encoder) = debezium => encoder.value_or_null(&mut body, &events[part.event]),
            None => json::body(&mut body, &events[part.event], format),
        }
    }
    body.extend(batched.then_some(b']'));
    body
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use opgate_event::{EventId, Op};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn batches_hold_each_part_once_and_keep_each_document_in_order(
            changes in prop::collection::vec((0..3, prop::collection::vec(0..3, 0..3)), 0..12),
        ) {
            let event = |(n, (id, _)): (usize, &(i32, _))| Event {
                key: Some(bson::rawdoc! {"_id": *id}.into()),
                ..Event::new(EventId(n as u128), Op::Update, Arc::default())
            };
            let events: Vec<_> = changes.iter().enumerate().map(event).collect();
            let address = |path| Address::new(opgate_http::Method::POST, format!("http://h/{path}").parse().unwrap(), None);
            let addresses: Vec<Addresses> = changes.iter().map(|(_, to)| Ok(to.iter().map(address).enumerate().collect())).collect();

            let requests = group(&events, &addresses, true, Event::document_hash);

            let sent = || requests.iter().flat_map(|request| request.parts.iter().map(|part| (part.event, request.address.clone())));
            for id in 0..3 {
                let own = changes.iter().enumerate().filter(|(_, change)| change.0 == id);
                let wanted: Vec<_> = own.flat_map(|(n, (_, to))| to.iter().map(move |path| (n, address(path)))).collect();
                prop_assert_eq!(sent().filter(|(n, _)| changes[*n].0 == id).collect::<Vec<_>>(), wanted);
            }
            let ids: std::collections::HashSet<_> = requests.iter().map(|request| request.id("r/s", &events)).collect();
            prop_assert_eq!(ids.len(), requests.len());
        }
    }
}
