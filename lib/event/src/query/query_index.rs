//! Finds the few of many queries that a document may match, without trying each.

use std::{collections::BTreeMap, ops::Range};

use super::{
    Query,
    matcher::{Condition, Operand, Test},
};
use crate::{Value, compare};

/// Indexes queries by a value that each requires, such as the 7 of `{tenant: 7, total: {$gt: 0}}`.
pub struct QueryIndex {
    /// The queries that require no particular value.
    always: Vec<usize>,
    fields: Vec<Field>,
}

struct Field {
    path: Vec<String>,
    members: Vec<usize>,
    /// The required values, sorted, each with the number of a query that requires it.
    values: Vec<(Operand, usize)>,
}

/// Some value at the path must equal one of these.
type Requirement<'q> = (&'q [String], &'q [Operand]);

impl QueryIndex {
    /// The caller gives each query a number. None is a query that may match anything.
    pub fn new<'q>(queries: impl IntoIterator<Item = (usize, Option<&'q Query>)>) -> Self {
        let required = |query: Option<&'q Query>| query.map_or(Vec::new(), |query| requirements(&query.condition));
        let queries: Vec<_> = queries.into_iter().map(|(number, query)| (number, required(query))).collect();
        let variety = variety(queries.iter().flat_map(|(_, requirements)| requirements));
        let (mut always, mut fields) = (Vec::new(), BTreeMap::new());
        for (number, requirements) in queries {
            // The field with the most different values tells the queries apart best.
            let Some((path, values)) = requirements.into_iter().max_by_key(|(path, _)| variety[path]) else {
                always.push(number);
                continue;
            };
            let new = || Field { path: path.to_vec(), members: Vec::new(), values: Vec::new() };
            let field = fields.entry(path).or_insert_with(new);
            field.members.push(number);
            field.values.extend(values.iter().map(|value| (Operand::new(value.value()), number)));
        }
        let mut fields: Vec<_> = fields.into_values().collect();
        for field in &mut fields {
            field.values.sort_by(|a, b| compare(a.0.value(), b.0.value()));
            field.values.dedup_by(|a, b| a.1 == b.1 && compare(a.0.value(), b.0.value()).is_eq());
        }
        Self { always, fields }
    }

    /// Whether the document makes any difference to the candidates.
    pub fn is_selective(&self) -> bool {
        !self.fields.is_empty()
    }

    /// Calls `visit` once for each query that may match, in no particular order. With no document, that is every query.
    pub fn candidates(&self, document: Option<Value<'_>>, mut visit: impl FnMut(usize)) {
        self.always.iter().copied().for_each(&mut visit);
        for field in &self.fields {
            match document.and_then(|document| field.only_value(document)) {
                Some(value) => field.values[field.equal_to(value)].iter().for_each(|(_, number)| visit(*number)),
                None => field.members.iter().copied().for_each(&mut visit),
            }
        }
    }
}

impl Field {
    /// The one value at the path; a missing value counts as null. None if the path meets an array, which has many.
    fn only_value<'d>(&self, document: Value<'d>) -> Option<Value<'d>> {
        self.path
            .iter()
            .try_fold(document, |value, name| Some(value.get(name).unwrap_or(Value::NULL)).filter(|v| !v.is_array()))
    }

    fn equal_to(&self, value: Value<'_>) -> Range<usize> {
        let start = self.values.partition_point(|(listed, _)| compare(listed.value(), value).is_lt());
        start
            ..start
                + self.values[start..].iter().take_while(|(listed, _)| compare(listed.value(), value).is_eq()).count()
    }
}

fn requirements(condition: &Condition) -> Vec<Requirement<'_>> {
    match condition {
        Condition::All(conditions) => conditions.iter().flat_map(requirements).collect(),
        Condition::Field(path, Test::In(values, patterns)) if patterns.is_empty() => vec![(path, values)],
        Condition::Field(..) | Condition::Any(_) | Condition::Not(_) => Vec::new(),
    }
}

/// How many different values are required at each path.
fn variety<'r, 'q: 'r>(requirements: impl Iterator<Item = &'r Requirement<'q>>) -> BTreeMap<&'q [String], usize> {
    let mut seen = BTreeMap::<_, std::collections::HashSet<_>>::new();
    for (path, values) in requirements {
        seen.entry(*path).or_default().extend(values.iter().map(|value| value.value().bytes()));
    }
    seen.into_iter().map(|(path, values)| (path, values.len())).collect()
}

#[cfg(test)]
mod tests {
    use bson::{Bson, RawDocumentBuf, bson, doc};

    use super::*;

    fn candidates(queries: &[Query], document: &RawDocumentBuf) -> Vec<usize> {
        let mut found = Vec::new();
        QueryIndex::new(queries.iter().map(Some).enumerate())
            .candidates(Some((&**document).into()), |at| found.push(at));
        found
    }

    #[test]
    fn one_of_a_hundred_queries_is_tried() {
        let query = |n| Query::from_document(&doc! {"tenant": {"id": n}, "paid": true}).unwrap();
        let queries: Vec<_> = (0..100).map(query).collect();
        assert_eq!(candidates(&queries, &bson::rawdoc! {"paid": true, "tenant": {"id": 42.0}}), [42]);
    }

    #[test]
    fn no_match_is_sieved_out_or_visited_twice() {
        let values: Vec<Bson> =
            bson::bson!([1, 1.0, 2, "1", null, f64::NAN, [], [1, 2], {"b": 1}, [{"b": 2}], {"b": [1]}])
                .as_array()
                .unwrap()
                .clone();
        let mut queries = Vec::new();
        for (path, value) in ["a", "a.b", "a.0"].iter().flat_map(|path| values.iter().map(move |value| (path, value))) {
            for test in [value.clone(), bson!({"$in": [value, 1, 1.0]}), bson!({"$ne": value})] {
                queries.push(Query::from_document(&doc! {*path: test}).unwrap());
            }
        }
        for document in values.iter().map(|value| doc! {"a": value}).chain([doc! {}]) {
            let document = RawDocumentBuf::try_from(document).unwrap();
            let found = candidates(&queries, &document);
            for (at, query) in queries.iter().enumerate() {
                let visits = found.iter().filter(|found| **found == at).count();
                assert!(
                    visits == 1 || (visits == 0 && query.matches(&document) == Ok(false)),
                    "{query:?} on {document:?}"
                );
            }
        }
    }
}
