//! The query matcher against MongoDB itself, on generated queries and documents.

use std::collections::BTreeSet;

use bson::{Binary, Bson, DateTime, Document, RawDocumentBuf, Regex, Timestamp, bson, doc, oid::ObjectId};
use fastrand::Rng;
use futures::TryStreamExt;
use opgate_event::Query;
use opgate_tests::Mongo;

const DOCUMENTS: i32 = 250;
const QUERIES: usize = 1500;

/// Few names and few values, so that many pairs match.
const NAMES: [&str; 6] = ["a", "a", "b", "b", "0", "1"];
const STRINGS: [&str; 12] = ["", "a", "A", "ab", "b", "a\n", "a\nb", "é", "É1", "a b", "1", "[&"];
const PATTERNS: [&str; 26] = [
    "^a",
    "a$",
    "^b$",
    "a.b",
    "(a|b)$",
    r"^\w+$",
    r"\d",
    r"^\W",
    r"a\s",
    r"\bb",
    r"\b1",
    "é",
    "a(?!b)",
    "^$",
    r"\Q[&\E",
    "[[&]",
    r"[^\d\s]b",
    "a b",
    r"a\Z",
    "^[[:upper:]]",
    r"a\hb",
    r"a\v",
    r"(?i)\p{Lu}\d",
    r"^(a)?(?(1)b|1)",
    r"\141\R",
    r"(*UCP)^\w$",
];

struct Generator(Rng);

impl Generator {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())].clone()
    }

    fn several<T>(&mut self, least: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.0.usize(least..4)).map(|_| make(self)).collect()
    }

    fn number(&mut self) -> Bson {
        let decimal = |text: &str| Bson::Decimal128(text.parse().unwrap());
        let small = self.0.i32(-1..4);
        match self.0.u8(..7) {
            0 | 1 => small.into(),
            2 => i64::from(small).into(),
            3 => (f64::from(small) / 2.0).into(),
            4 => decimal(self.pick(&[
                "1",
                "1.00",
                "0.5",
                "0.1",
                "-0",
                "2E+3",
                "9007199254740993",
                "NaN",
                "Inf",
                "-1E+400",
            ])),
            5 => self
                .pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 0.1, 9007199254740992.0, 2f64.powi(63)])
                .into(),
            _ => self.pick(&[9007199254740993, 9007199254740992, i64::MAX, i64::MIN, 2000]).into(),
        }
    }

    fn regex(&mut self) -> Bson {
        let (pattern, options) = (self.pick(&PATTERNS), self.pick(&["", "", "i", "m", "s", "x"]));
        Regex { pattern: pattern.try_into().unwrap(), options: options.try_into().unwrap() }.into()
    }

    fn scalar(&mut self) -> Bson {
        match self.0.u8(..20) {
            0..8 => self.number(),
            8..13 => self.pick(&STRINGS).into(),
            13 | 14 => Bson::Null,
            15 => self.0.bool().into(),
            16 => DateTime::from_millis(self.0.i64(-1..2)).into(),
            17 => Binary { subtype: self.pick(&[0, 5]).into(), bytes: self.several(0, |this| this.0.u8(..2)) }.into(),
            18 => Timestamp { time: self.pick(&[1, u32::MAX]), increment: self.0.u32(1..3) }.into(),
            _ => {
                self.pick(&[Bson::MinKey, Bson::MaxKey, ObjectId::from_bytes([1; 12]).into(), Bson::Symbol("a".into())])
            }
        }
    }

    fn value(&mut self, depth: u8) -> Bson {
        match self.0.u8(..if depth == 0 { 4 } else { 10 }) {
            0..4 => self.scalar(),
            4..7 => self.several(0, |this| this.value(depth - 1)).into(),
            _ => self.document(depth - 1).into(),
        }
    }

    fn document(&mut self, depth: u8) -> Document {
        let field = |this: &mut Self| if this.0.u8(..40) == 0 { this.regex() } else { this.value(depth) };
        self.several(0, |this| (this.pick(&NAMES).to_owned(), field(this))).into_iter().collect()
    }

    fn operand(&mut self) -> Bson {
        let depth = self.pick(&[0, 0, 1]);
        self.value(depth)
    }

    fn value_or_regex(&mut self) -> Bson {
        if self.0.u8(..6) == 0 { self.regex() } else { self.operand() }
    }

    /// A mask or a list of positions.
    fn bits(&mut self) -> Bson {
        match self.0.u8(..3) {
            0 => self.pick(&[bson!(0), bson!(1), bson!(3_i64), bson!(2.0), bson!(257), bson!(i64::MAX)]),
            1 => self.several(0, |this| this.pick(&[0, 0, 1, 8, 53, 63, 200])).into(),
            _ => Binary { subtype: 0.into(), bytes: self.several(0, |this| this.0.u8(..4)) }.into(),
        }
    }

    fn operators(&mut self, depth: u8) -> Document {
        let mut operators = match self.0.u8(..if depth == 0 { 15 } else { 20 }) {
            0..5 => doc! {self.pick(&["$eq", "$ne", "$gt", "$gte", "$lt", "$lte"]): self.operand()},
            5..8 => doc! {self.pick(&["$in", "$nin", "$all"]): self.several(0, Self::value_or_regex)},
            8 => doc! {"$size": self.pick(&[bson!(0), bson!(1_i64), bson!(2.0)])},
            9 => doc! {"$exists": self.pick(&[bson!(true), bson!(false), bson!(0), bson!(1)])},
            10 => {
                let kinds = bson!(["number", "array", "object", "null", "string", 1, -1, ["int", "bool"], "decimal"]);
                doc! {"$type": self.pick(kinds.as_array().unwrap())}
            }
            11 => doc! {"$mod": [self.pick(&[bson!(2), bson!(-3), bson!(2.5)]), self.0.i32(-1..2)]},
            12 => doc! {"$regex": self.pick(&PATTERNS), "$options": self.pick(&["", "i", "ms"])},
            13 | 14 => doc! {self.pick(&["$bitsAllSet", "$bitsAllClear", "$bitsAnySet", "$bitsAnyClear"]): self.bits()},
            15 => doc! {"$not": self.operators(depth - 1)},
            16 => doc! {"$not": self.regex()},
            17 => doc! {"$elemMatch": self.operators(depth - 1)},
            18 => doc! {"$elemMatch": self.query(depth - 1)},
            _ => doc! {"$all": self.several(1, |this| doc! {"$elemMatch": this.operators(depth - 1)})},
        };
        if self.0.u8(..6) == 0 {
            operators.extend(self.operators(0));
        }
        operators
    }

    fn query(&mut self, depth: u8) -> Document {
        let length = self.pick(&[1, 1, 1, 2, 2, 3]);
        let path = (0..length).map(|_| self.pick(&NAMES)).collect::<Vec<_>>().join(".");
        let mut query = match self.0.u8(..if depth == 0 { 7 } else { 8 }) {
            0 | 1 => doc! {path: self.value_or_regex()},
            2..7 => doc! {path: self.operators(depth)},
            _ => doc! {self.pick(&["$and", "$or", "$nor"]): self.several(1, |this| this.query(depth - 1))},
        };
        if self.0.u8(..8) == 0 {
            query.extend(self.query(0));
        }
        query
    }
}

/// `OPGATE_TEST_SEED` tries other pairs.
#[tokio::test]
async fn the_matcher_selects_what_mongodb_finds() {
    let seed = std::env::var("OPGATE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut generator = Generator(Rng::with_seed(seed));
    let mongo = Mongo::shared().await;
    let collection = mongo.database().collection::<Document>("documents");
    let documents = (0..DOCUMENTS).map(|id| doc! {"_id": id}.into_iter().chain(generator.document(3)).collect());
    let documents: Vec<Document> = documents.collect();
    collection.insert_many(&documents).await.unwrap();
    let raw: Vec<_> = documents.iter().map(|document| RawDocumentBuf::try_from(document).unwrap()).collect();

    let (mut differences, mut discerning) = (Vec::new(), 0);
    for _ in 0..QUERIES {
        let query = generator.query(2);
        let found = collection.find(query.clone()).projection(doc! {"_id": 1}).batch_size(1000).await;
        let found: Vec<_> = found.unwrap_or_else(|error| panic!("{query}: {error}")).try_collect().await.unwrap();
        let theirs: BTreeSet<_> = found.iter().map(|document| document.get_i32("_id").unwrap() as usize).collect();
        let compiled = Query::from_document(&query).unwrap_or_else(|error| panic!("{query}: {error}"));
        let ours: BTreeSet<_> = (0..raw.len()).filter(|&id| compiled.matches(&raw[id]).unwrap()).collect();
        discerning += usize::from((1..raw.len()).contains(&theirs.len()));
        if let Some(&id) = ours.symmetric_difference(&theirs).min_by_key(|&&id| raw[id].as_bytes().len()) {
            differences.push(format!("{query} on {}: MongoDB says {}", documents[id], theirs.contains(&id)));
        }
    }
    differences.sort_by_key(String::len);
    let count = differences.len();
    assert!(count == 0, "{count} queries differ, among them:\n{}", differences[..count.min(12)].join("\n"));
    assert!(discerning > QUERIES / 3, "only {discerning} queries tell documents apart");
}
