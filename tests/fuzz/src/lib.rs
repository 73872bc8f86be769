//! Runs a fuzz target on mutations of some valid inputs.
//!
//! A target panics on a fault, and returns whether its parser accepted the input. Accepted inputs are mutated further.
//! By default a run is short and always the same. `OPGATE_FUZZ_SECONDS` makes it long, with a random seed that it
//! prints, and `OPGATE_FUZZ_SEED` repeats such a run.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Instant,
};

use bson::{Bson, Document};
use fastrand::Rng;

const QUICK_RUN: u64 = 5000;
const MAX_CORPUS: usize = 2000;
/// A larger input is tried, but not mutated further.
const MAX_KEPT_BYTES: usize = 2048;
const EDGES: [i64; 10] = [0, 1, -1, 5, 255, 1 << 31, (1 << 31) - 1, 1 << 53, i64::MIN, i64::MAX];

pub fn bytes(seeds: &[Vec<u8>], target: impl FnMut(&[u8]) -> bool) {
    run(seeds, target, |random, input, donor| {
        edit_bytes(random, input, donor);
        input.clone()
    });
}

/// Most edits of bytes break a length, so this edits fields and values, and damages the bytes of one input in four.
pub fn documents(seeds: &[Document], target: impl FnMut(&[u8]) -> bool) {
    run(seeds, target, |random, input, donor| {
        edit_document(random, input, donor);
        let mut bytes = input.to_vec().expect("no key has a NUL");
        if random.u8(..4) == 0 {
            let at = random.usize(..bytes.len());
            bytes[at] = if random.bool() { random.u8(..20) } else { random.u8(..) };
        }
        bytes
    });
}

/// `mutate` edits an input with parts of another, and returns its bytes.
fn run<T: Clone>(seeds: &[T], mut target: impl FnMut(&[u8]) -> bool, mutate: impl Fn(&mut Rng, &mut T, &T) -> Vec<u8>) {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let seconds = setting("OPGATE_FUZZ_SECONDS");
    let seed = setting("OPGATE_FUZZ_SEED").unwrap_or(if seconds.is_some() { fastrand::u64(..) } else { 1 });
    println!("seed {seed}");
    let (mut random, mut corpus, began) = (Rng::with_seed(seed), seeds.to_vec(), Instant::now());
    let (mut executions, mut accepted) = (0, 0);
    while seconds.map_or(executions < QUICK_RUN, |seconds| began.elapsed().as_secs() < seconds) {
        // Half of the choices are seeds, so that the corpus cannot lose what they cover.
        let mut choose = || {
            let among = if random.bool() { seeds } else { &corpus };
            &among[random.usize(..among.len())]
        };
        let (mut input, donor) = (choose().clone(), choose());
        let bytes = mutate(&mut random, &mut input, donor);
        executions += 1;
        let Ok(is_accepted) = catch_unwind(AssertUnwindSafe(|| target(&bytes))) else {
            panic!("execution {executions} of seed {seed} failed on b\"{}\"", bytes.escape_ascii());
        };
        accepted += u64::from(is_accepted);
        if is_accepted && bytes.len() <= MAX_KEPT_BYTES {
            if corpus.len() == MAX_CORPUS {
                corpus.swap_remove(random.usize(..MAX_CORPUS));
            }
            corpus.push(input);
        }
    }
    println!("{executions} executions, {accepted} accepted");
    assert!(accepted > executions / 20, "too few inputs get past the parser's first checks");
}

fn edit_bytes(random: &mut Rng, input: &mut Vec<u8>, donor: &[u8]) {
    let mut range = |len: usize| {
        let start = random.usize(..=len);
        start..len.min(start + random.usize(..24))
    };
    let (part, donated) = (range(input.len()), &donor[range(donor.len())]);
    let over = |len: usize| part.start..input.len().min(part.start + len);
    let (replaced, new) = match random.u8(..6) {
        0 => (over(1), vec![random.u8(..)]),
        1 => (over(4), edge(random).to_le_bytes()[..4].to_vec()),
        2 => (over(0), vec![random.u8(..128)]),
        3 => (over(0), donated.to_vec()),
        4 => (part, donated.to_vec()),
        _ => (part, Vec::new()),
    };
    input.splice(replaced, new);
}

fn edit_document(random: &mut Rng, document: &mut Document, donor: &Document) {
    let Some(key) = random.choice(Vec::from_iter(document.keys())).cloned() else { return document.clone_from(donor) };
    let (new_key, new_value) = any_field(random, donor);
    match (random.u8(..12), document.get_mut(&key)) {
        (0, _) => drop(document.remove(key)),
        (1, _) => drop(document.insert(new_key, new_value)),
        (2, _) => drop(document.remove(key).map(|value| document.insert(new_key, value))),
        (_, value) => value.into_iter().for_each(|value| edit_value(random, value, donor)),
    }
}

fn edit_value(random: &mut Rng, value: &mut Bson, donor: &Document) {
    let (new_key, new_value) = any_field(random, donor);
    match (random.u8(..10), &mut *value) {
        (0, _) => *value = bson::doc! {new_key: value.clone()}.into(),
        (1, Bson::Array(items)) => items.push(new_value),
        (2.., Bson::Document(document)) => edit_document(random, document, donor),
        (3.., Bson::Array(items)) if !items.is_empty() => {
            let at = random.usize(..items.len());
            edit_value(random, &mut items[at], donor);
        }
        (5.., Bson::String(text)) => {
            let mut bytes = std::mem::take(text).into_bytes();
            edit_bytes(random, &mut bytes, new_value.as_str().unwrap_or(&new_key).as_bytes());
            *text = String::from_utf8_lossy(&bytes).into();
        }
        (1, _) => *value = vec![value.clone()].into(),
        (2 | 5, _) => *value = edge(random).into(),
        (6, _) => *value = if random.bool() { edge(random) as f64 } else { f64::from_bits(random.u64(..)) }.into(),
        (7, _) => *value = bson::Decimal128::from_bytes(random.u128(..).to_le_bytes()).into(),
        _ => *value = new_value,
    }
}

/// A key and its value, from any depth.
fn any_field(random: &mut Rng, document: &Document) -> (String, Bson) {
    let Some((key, value)) = random.choice(Vec::from_iter(document)) else { return (String::new(), Bson::Null) };
    match value.as_array().and_then(|items| random.choice(items)).filter(|_| random.bool()).unwrap_or(value) {
        Bson::Document(inner) if random.u8(..4) > 0 => any_field(random, inner),
        value => (key.clone(), value.clone()),
    }
}

fn edge(random: &mut Rng) -> i64 {
    EDGES[random.usize(..EDGES.len())]
}
