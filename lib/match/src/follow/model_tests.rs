//! Compares a route's transitions with a reference that knows each document's true states, through crashes and scans.

use std::{collections::BTreeMap, sync::Arc};

use bson::{RawDocumentBuf, rawdoc};
use fastrand::Rng;
use opgate_config::{ConfigSource, Plan};
use opgate_event::{Event, EventId, Namespace, Op, Recipients, Transition, overlay};

use super::{
    followed::Mark,
    membership::{MOST, Membership},
};
use crate::{Decision, Followed, Rule, State};

/// The fields `a` and `b`, or None while the document does not exist.
type Fields = Option<[bool; 2]>;

/// The version at which the route begins.
const START: u64 = 10;

struct Change {
    event: Event,
    id: i32,
    before: Fields,
    after: Fields,
}

struct Route {
    rule: Rule,
    followed: Followed,
    reads_b: bool,
}

impl Route {
    fn new(reads_b: bool) -> Self {
        let query = if reads_b { "{a: true, b: true}" } else { "{a: true}" };
        let config = format!(
            "sources: {{s: {{uri: 'mongodb://db'}}}}\n\
             routes: [{{name: r, match: {{namespace: d.c, query: {query}, when: [enter, stay, leave]}}, sinks: [log]}}]"
        );
        let plan = Plan::check(&ConfigSource::from_text("test", &config)).unwrap();
        Self { rule: Rule::new(&plan, 0), followed: Followed::default(), reads_b }
    }

    fn matches(&self, fields: Fields) -> bool {
        fields.is_some_and(|[a, b]| a && (b || !self.reads_b))
    }

    fn expected(&self, change: &Change) -> Option<Transition> {
        Transition::between(self.matches(change.before), self.matches(change.after))
    }

    fn take(&mut self, event: &Event) -> Option<Transition> {
        self.conclude(event, self.rule.begin(event, false))
    }

    fn conclude(&mut self, event: &Event, state: State) -> Option<Transition> {
        match self.followed.apply(&self.rule, event, state, false) {
            State::Decided(Decision::Transition(transition)) => Some(transition),
            _ => None,
        }
    }

    /// Only what is stored survives.
    fn restart(&mut self) {
        for entry in self.followed.0.values_mut().flat_map(|documents| documents.entries.values_mut()) {
            let mut record = RawDocumentBuf::new();
            entry.membership.add_to(&mut record);
            entry.membership = Membership::from_record(&record).unwrap();
        }
    }
}

fn document(id: i32, fields: Fields) -> Option<opgate_event::Doc> {
    fields.map(|[a, b]| rawdoc! {"_id": id, "a": a, "b": b}.into())
}

fn event(number: usize, op: Op, id: i32, fields: Fields) -> Event {
    let namespace = Arc::new(Namespace { source: "s".into(), db: "d".into(), collection: "c".into() });
    let (key, document) = (Some(rawdoc! {"_id": id}.into()), document(id, fields));
    Event { key, document, ..Event::new(EventId(number as u128), op, namespace) }
}

/// Changes of the documents in `states`, some of which share a transaction.
fn history(random: &mut Rng, mut states: Vec<Fields>, length: usize) -> Vec<Change> {
    let (mut version, mut ordinal) = (START + 1, 0);
    let change = |number| {
        let id = random.usize(..states.len());
        let (before, fresh, mut updated) = (states[id], Some([random.bool(), random.bool()]), rawdoc! {"note": 1});
        let (op, after) = match (before, random.u8(..10)) {
            (None, _) => (Op::Insert, fresh),
            (_, 0) => (Op::Delete, None),
            (_, 1) => (Op::Replace, fresh),
            (_, 2..4) => (Op::Update, before),
            (Some([a, b]), 4..8) => {
                updated = rawdoc! {"a": !a};
                (Op::Update, Some([!a, b]))
            }
            (Some([a, b]), _) => {
                updated = rawdoc! {"b": !b};
                (Op::Update, Some([a, !b]))
            }
        };
        (version, ordinal) = if random.u8(..3) == 0 { (version, ordinal + 1) } else { (version + 1, 1) };
        states[id] = after;
        let changes = (op == Op::Update).then(|| rawdoc! {"updated": updated}.into());
        Change {
            event: Event { version, ordinal, changes, ..event(number, op, id as i32, after) },
            id: id as i32,
            before,
            after,
        }
    };
    (0..length).map(change).collect()
}

/// The change as a collection with no images gives it: an update's document is looked up at some later time.
fn looked_up(random: &mut Rng, changes: &[Change], at: usize) -> Event {
    let Change { event, id, .. } = &changes[at];
    let Some(written) = &event.changes else { return event.clone() };
    let later =
        changes[..=random.usize(at..changes.len().min(at + 8))].iter().rfind(|change| change.id == *id).unwrap();
    Event { document: document(*id, later.after).map(|found| overlay(&found, written)), ..event.clone() }
}

/// Gives the changes to the route, going back at random. Each must get the same `enter` or `leave` every time.
fn with_crashes(random: &mut Rng, route: &mut Route, changes: &[Change], has_images: bool) -> Vec<Option<Transition>> {
    let mut fired = Vec::new();
    while fired.len() < changes.len() {
        route.restart();
        for at in random.usize(..=fired.len())..random.usize(fired.len() + 1..=changes.len()) {
            let event = if has_images { changes[at].event.clone() } else { looked_up(random, changes, at) };
            match (route.take(&event), fired.get(at).copied()) {
                (got, None) => fired.push(got),
                // An update that was not delivered may be, once its look-up finds a newer document.
                (got, Some(None | Some(Transition::Stay))) if route.reads_b && !has_images => {
                    assert!(
                        got != Some(Transition::Leave) || fired[at].is_none(),
                        "a receiver would discard this leave"
                    );
                    fired[at] = got;
                }
                (got, Some(first)) => assert_eq!(got, first, "change {at}"),
            }
        }
    }
    fired
}

#[test]
fn each_transition_fires_once_and_in_order_through_crashes() {
    for seed in 0..600 {
        let mut random = Rng::with_seed(seed);
        // A query on one field needs no images.
        let (reads_b, has_images) = [(true, true), (false, true), (false, false)][seed as usize % 3];
        let (mut route, changes) = (Route::new(reads_b), history(&mut random, vec![None; 3], 60));
        let expected: Vec<_> = changes.iter().map(|change| route.expected(change)).collect();
        assert_eq!(with_crashes(&mut random, &mut route, &changes, has_images), expected, "seed {seed}");
        let replayed = |change: &Change| route.take(&Event { replayed: true, ..change.event.clone() });
        assert_eq!(Vec::from_iter(changes.iter().map(replayed)), expected, "seed {seed}");
    }
}

#[test]
fn without_images_transitions_alternate_and_end_on_the_true_state() {
    for seed in 0..600 {
        let mut random = Rng::with_seed(seed);
        let (mut route, changes) = (Route::new(true), history(&mut random, vec![None; 2], 40));
        let (mut members, mut truth) = (BTreeMap::new(), BTreeMap::new());
        for (change, fired) in changes.iter().zip(with_crashes(&mut random, &mut route, &changes, false)) {
            let is_member = members.entry(change.id).or_insert(false);
            match fired {
                Some(Transition::Enter) => assert!(!std::mem::replace(is_member, true), "seed {seed}"),
                Some(Transition::Leave) => assert!(std::mem::replace(is_member, false), "seed {seed}"),
                _ => {}
            }
            truth.insert(change.id, route.matches(change.after));
        }
        assert_eq!(members, truth, "seed {seed}");
    }
}

#[test]
fn a_scan_finds_the_members_at_its_start_whatever_changes_meanwhile() {
    for seed in 0..400 {
        let mut random = Rng::with_seed(seed);
        let (mut route, delivers_members) = (Route::new(true), random.bool());
        let first: Vec<Fields> =
            (0..6).map(|_| random.bool().then(|| [random.u8(..4) > 0, random.u8(..4) > 0])).collect();
        // An earlier query has left members of its own.
        for id in (0..6).filter(|_| random.bool()) {
            route.take(&Event { version: 1, ..event(900, Op::Insert, id, Some([true, true])) });
        }
        let sinks = vec!["r/log".to_owned()];
        let recipients =
            Some(Arc::new(Recipients { sinks, members_at: START, delivers_members, ..Recipients::default() }));
        let (mut events, mut states, mut touched) = (Vec::new(), first.clone(), [false; 6]);
        for change in history(&mut random, first.clone(), 30) {
            for id in [random.usize(..6), change.id as usize].into_iter().filter(|id| states[*id].is_some()) {
                let is_due = !std::mem::replace(&mut touched[id], true) && delivers_members && route.matches(first[id]);
                let read = event(1000 + events.len(), Op::Read, id as i32, states[id]);
                let read = Event { version: change.event.version - 1, recipients: recipients.clone(), ..read };
                events.push((read, is_due.then_some(Transition::Enter)));
            }
            states[change.id as usize] = change.after;
            events.push((change.event.clone(), route.expected(&change)));
        }
        for (at, (event, expected)) in
            events.iter().enumerate().chain(events.iter().enumerate().skip(random.usize(..30)))
        {
            assert_eq!(route.take(event), *expected, "seed {seed}, event {at}");
        }
    }
}

#[test]
fn a_repeat_from_before_the_oldest_entry_loses_no_transition() {
    let mut random = Rng::with_seed(7);
    let (mut route, changes) = (Route::new(false), history(&mut random, vec![None], 8 * MOST));
    let first: Vec<_> = changes.iter().map(|change| route.take(&change.event)).collect();
    for (change, first) in changes.iter().zip(first) {
        let again = route.take(&change.event);
        assert!(
            again == first || !matches!(first, Some(Transition::Enter | Transition::Leave)),
            "{first:?} became {again:?}"
        );
    }
}

#[test]
fn a_dead_letter_is_made_up_by_its_replay_or_by_the_next_change() {
    let change = |version, op, fields| Event { version, ordinal: 1, ..event(version as usize, op, 1, fields) };
    let (paid, deleted) = (change(1, Op::Insert, Some([true, true])), change(3, Op::Delete, None));
    let note =
        Event { changes: Some(rawdoc! {"updated": {"note": 1}}.into()), ..change(2, Op::Update, Some([true, true])) };
    let replay = Event { replayed: true, ..paid.clone() };
    for (later, expected) in [
        ([&replay, &note], [Some(Transition::Enter), Some(Transition::Stay)]),
        ([&note, &replay], [Some(Transition::Enter), None]),
        ([&deleted, &replay], [None, None]),
    ] {
        let mut route = Route::new(true);
        assert_eq!(route.conclude(&paid, State::Failed(opgate_bus::Fault::new("it threw"))), None);
        assert_eq!(later.map(|event| route.take(event)), expected);
    }
}

fn on_shard(shard: i32, op: Op, version: u64, fields: Fields) -> Event {
    let key = Some(rawdoc! {"shard": shard, "_id": 1}.into());
    Event { key, version, ordinal: 1, ..event(0, op, 1, fields) }
}

#[test]
fn a_member_that_moves_between_shards_ends_on_the_right_transition_in_either_order() {
    use Transition::{Enter, Leave};
    for ((deleted, inserted), matches) in [(2, 2), (2, 3), (3, 2)].into_iter().flat_map(|at| [(at, true), (at, false)])
    {
        let (delete, insert) =
            (on_shard(1, Op::Delete, deleted, None), on_shard(2, Op::Insert, inserted, Some([matches; 2])));
        let added = Event { version: deleted, ordinal: 2, ..insert.clone() };
        let (moved, expected) = match (deleted < inserted, matches) {
            (true, true) => (vec![delete, insert], vec![Leave, Enter]),
            (true, false) => (vec![delete, insert], vec![Leave]),
            (false, true) if deleted == inserted => (vec![insert, delete, added], vec![Enter, Enter]),
            (false, true) => (vec![insert, delete, added], vec![Enter, Leave, Enter]),
            (false, false) => (vec![insert, delete, added], vec![Leave]),
        };
        let mut route = Route::new(true);
        route.take(&on_shard(1, Op::Insert, 1, Some([true, true])));
        for round in ["first", "repeat"] {
            let fired = Vec::from_iter(moved.iter().filter_map(|event| route.take(event)));
            assert_eq!(fired, expected, "{round}, deleted at {deleted}, inserted at {inserted}");
        }
        assert_eq!(route.take(&on_shard(2, Op::Delete, 4, None)), matches.then_some(Leave));
    }
}

#[test]
fn the_repeated_delete_of_a_move_that_made_a_member_is_no_leave() {
    let moved = [on_shard(1, Op::Delete, 2, None), on_shard(2, Op::Insert, 2, Some([true, true]))];
    let mut route = Route::new(true);
    for round in ["first", "repeat"] {
        assert_eq!(moved.each_ref().map(|event| route.take(event)), [None, Some(Transition::Enter)], "{round}");
    }
    assert_eq!(route.take(&on_shard(2, Op::Delete, 3, None)), Some(Transition::Leave));
}

#[test]
fn a_scan_overrules_only_what_other_conditions_have_judged() {
    let scan = Recipients { sinks: vec!["r/log".to_owned()], members_at: START, ..Recipients::default() };
    let read =
        Event { version: START + 1, recipients: Some(scan.into()), ..event(2, Op::Read, 1, Some([false, false])) };
    let insert = Event { version: START + 1, ordinal: 1, ..event(1, Op::Insert, 1, Some([true, true])) };
    let delete = Event { version: START + 2, ordinal: 1, ..event(3, Op::Delete, 1, None) };
    // An excluded read would cancel the document's timer.
    for (is_edited, decision, last) in
        [(false, Decision::Ignored, Some(Transition::Leave)), (true, Decision::Excluded, None)]
    {
        let mut route = Route::new(false);
        route.take(&insert);
        route.restart();
        route.rule = Route::new(is_edited).rule;
        let state = route.followed.apply(&route.rule, &read, route.rule.begin(&read, false), false);
        assert_eq!((state, route.take(&delete)), (State::Decided(decision), last));
    }
}

#[test]
fn a_replay_does_not_give_a_deferred_document_back_to_the_router() {
    let Route { rule, mut followed, .. } = Route::new(false);
    let [first, second] = [1, 2].map(|number| event(number, Op::Replace, 1, Some([true, true])));
    for event in [&first, &second, &Event { replayed: true, ..first.clone() }] {
        assert!(followed.defers(&rule, event, true));
    }
    let mark = followed.0[&rule.index].marks.values().next();
    assert!(matches!(mark, Some(Mark::New(id)) if *id == second.id.to_string()));
}
