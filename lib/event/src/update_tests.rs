//! Property tests of matching and overlays, on random updates to one document.

use bson::{Bson, Document, RawDocumentBuf, bson, doc};
use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};

use crate::{Doc, Query, Undecided, Value, apply_changes, overlay};

fn value() -> impl Strategy<Value = Bson> {
    select(vec![bson!(1), bson!(2), Bson::Null]).prop_recursive(3, 12, 3, |inner| {
        let fields = btree_map(select(vec!["a".to_owned(), "b".to_owned()]), inner.clone(), 0..3);
        prop_oneof![vec(inner, 0..4).prop_map(Bson::Array), fields.prop_map(|all| Document::from_iter(all).into())]
    })
}

fn state() -> impl Strategy<Value = Bson> {
    (value(), value()).prop_map(|(a, b)| bson!({"a": a, "b": b}))
}

fn query() -> impl Strategy<Value = Document> {
    let tests = bson!([
        1, null, [1], {"$ne": 1}, {"$gt": 1}, {"$exists": true}, {"$size": 1}, {"$type": "array"},
        {"$elemMatch": {"$eq": 1}}, {"$elemMatch": {"a": 1}},
    ]);
    let path = (select(vec!["a", "b"]), vec(select(vec![".a", ".b", ".0", ".1"]), 0..3));
    (path, select(tests.as_array().unwrap().clone()))
        .prop_map(|((first, rest), test)| doc! {format!("{first}{}", rest.concat()): test})
}

/// The changes from one state to the next, as finely as MongoDB can report them.
fn changes(old: &Bson, new: &Bson) -> RawDocumentBuf {
    fn compare(path: &str, old: Option<&Bson>, new: &Bson, out: &mut (Document, Vec<String>, Vec<Document>)) {
        let below = |name: &str| format!("{path}.{name}").trim_start_matches('.').to_owned();
        match (old, new) {
            (Some(Bson::Document(old)), Bson::Document(new)) => {
                out.1.extend(old.keys().filter(|name| !new.contains_key(name)).map(|name| below(name)));
                new.iter().for_each(|(name, value)| compare(&below(name), old.get(name), value, out));
            }
            (Some(Bson::Array(old)), Bson::Array(new)) => {
                out.2.extend((new.len() < old.len()).then(|| doc! {"field": path, "newSize": new.len() as i32}));
                new.iter().enumerate().for_each(|(at, item)| compare(&below(&at.to_string()), old.get(at), item, out));
            }
            _ if old == Some(new) => {}
            _ => drop(out.0.insert(path, new)),
        }
    }
    let mut out = Default::default();
    compare("", Some(old), new, &mut out);
    doc! {"updated": out.0, "removed": out.1, "truncated": out.2}.try_into().unwrap()
}

fn raw(state: &Bson) -> Doc {
    RawDocumentBuf::try_from(state.as_document().unwrap()).unwrap().into()
}

/// Whether each part of `value` is at the same path in one of the states. An array must be identical to that state's.
fn is_from(value: Value<'_>, states: [Option<Value<'_>>; 2]) -> bool {
    if !value.is_document() {
        return states.contains(&Some(value));
    }
    let documents = states.map(|state| state.filter(|state| state.is_document()));
    documents.iter().any(Option::is_some)
        && value.fields().all(|(name, field)| is_from(field, documents.map(|state| state?.get(name))))
}

proptest! {
    #![proptest_config(Config { cases: 600, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn an_overlay_invents_nothing(before in state(), after in state(), later in state()) {
        let changes = changes(&before, &after);
        let (laid, after, later) = (overlay(&raw(&later), &changes), raw(&after), raw(&later));
        prop_assert!(is_from(laid.value(), [Some(after.value()), Some(later.value())]), "{:?}", laid.value());
        prop_assert_eq!(overlay(&after, &changes), after);
    }

    #[test]
    fn changes_applied_to_the_state_before_give_the_state_after(before in state(), after in state()) {
        let applied = apply_changes(&raw(&before), &changes(&before, &after));
        prop_assert_eq!(Bson::from(Document::try_from(&*applied).unwrap()), after);
    }

    #[test]
    fn what_the_changes_decide_is_true_of_the_document(before in state(), after in state(), all in vec(query(), 20)) {
        let (changes, after) = (changes(&before, &after), raw(&after));
        for query in all.iter().map(|query| Query::from_document(query).unwrap()) {
            let answer = query.matches_update(&changes, None, |_| None);
            prop_assert!([Err(Undecided::UnknownField), query.matches(&after)].contains(&answer), "{query:?}");
        }
    }
}
