//! Finds what a batch of documents joins, with one query where that is possible. `lookup` uses it too.

use std::sync::Arc;

use bson::{RawDocumentBuf, rawdoc};
use futures::{StreamExt, TryStreamExt, stream};
use opgate_config::JoinStep;
use opgate_event::{Doc, DocBuilder, Mask, Value, apply_changes, compare, join_values};
use opgate_mongo::state::Link;
use opgate_script::{FindError, Finder};

use super::group;
use crate::steps::index::{self, Index};

const CONCURRENT_QUERIES: usize = 4;

/// One join, in one database.
#[derive(Clone, Copy)]
pub struct Joiner<'j> {
    pub options: &'j JoinStep,
    pub finder: &'j Arc<dyn Finder>,
    pub db: &'j str,
    /// Whether results list the ids that they were made of.
    pub with_ids: bool,
}

/// The values that one document looks for.
pub struct Wanted<'d> {
    exact: Vec<Value<'d>>,
    /// `{_id: …}` with the ObjectId of each hex string, and the reverse.
    other_forms: Vec<Doc>,
}

pub struct Joined {
    /// What `as` is set to: an array of these with `many`, and otherwise the first or null.
    pub documents: Vec<Doc>,
    pub ids: Vec<Link>,
}

impl<'d> Wanted<'d> {
    fn of(document: &'d Doc, local_field: &str) -> Self {
        let exact = join_values(document.value(), local_field);
        Self { other_forms: exact.iter().filter_map(|value| value.other_id_form()).collect(), exact }
    }

    pub fn values(&self) -> Vec<Value<'_>> {
        self.exact.iter().copied().chain(self.other_forms.iter().map(index::id)).collect()
    }
}

impl Joined {
    pub fn size(&self) -> usize {
        self.documents.iter().map(|document| document.as_bytes().len()).sum::<usize>() + size_of_val(&self.ids[..])
    }

    pub fn attach(&self, options: &JoinStep, document: &Doc) -> Doc {
        let (mut values, into) = (self.documents.iter().map(Doc::value), &options.lookup.into);
        let mut changes = DocBuilder::new();
        changes.document("updated", |updated| match options.lookup.many {
            true => updated.array(into, values),
            false => updated.push(into, values.next().unwrap_or(Value::NULL)),
        });
        apply_changes(document, &changes.finish())
    }
}

/// Many events can share one large match, so what is built is bounded as well as what is fetched.
pub struct Room(usize);

impl Room {
    pub fn new() -> Self {
        Self(index::MAX_BYTES)
    }

    pub fn take(&mut self, joined: Joined) -> Result<Joined, FindError> {
        self.0 = self.0.checked_sub(joined.size()).ok_or(FindError::TooLarge)?;
        Ok(joined)
    }
}

impl Joiner<'_> {
    /// One result for each document.
    pub async fn join(self, documents: &[Doc]) -> Result<Vec<Joined>, FindError> {
        let wanted = Vec::from_iter(documents.iter().map(|it| Wanted::of(it, &self.options.lookup.local_field)));
        let mut room = Room::new();
        let mut results = match self.options.group.is_empty() {
            true => match self.matches(&wanted, None, &mut room).await {
                // MongoDB can apply a limit only if the query is for one document.
                Err(FindError::TooLarge) if self.limit().is_some() => {
                    room = Room::new();
                    wanted.iter().map(|_| None).collect()
                }
                matches => matches?.into_iter().map(Some).collect(),
            },
            false => group::together(self, &wanted, &mut room).await?,
        };
        let left = Vec::from_iter((0..wanted.len()).filter(|at| results[*at].is_none()));
        let queries = Vec::from_iter(left.into_iter().map(|at| self.alone(at, &wanted[at])));
        let mut answers = stream::iter(queries).buffer_unordered(CONCURRENT_QUERIES);
        while let Some((at, joined)) = answers.try_next().await? {
            results[at] = Some(room.take(joined)?);
        }
        Ok(results.into_iter().flatten().collect())
    }

    async fn alone(self, at: usize, wanted: &Wanted<'_>) -> Result<(usize, Joined), FindError> {
        if !self.options.group.is_empty() {
            return Ok((at, group::alone(self, wanted).await?));
        }
        Ok((at, self.matches(std::slice::from_ref(wanted), self.limit(), &mut Room::new()).await?.remove(0)))
    }

    fn limit(self) -> Option<usize> {
        if self.options.lookup.many { self.options.limit } else { Some(1) }
    }

    async fn matches(
        self,
        wanted: &[Wanted<'_>],
        most: Option<usize>,
        room: &mut Room,
    ) -> Result<Vec<Joined>, FindError> {
        let JoinStep { lookup, sort, fields, .. } = self.options;
        let is_sorted = !sort.is_empty() || most.is_some();
        let mut stages = Vec::from_iter(most.map(|most| rawdoc! {"$limit": most as i64}));
        stages.extend((!fields.is_empty()).then(|| projection(fields.iter().chain([&lookup.foreign_field]))));
        let mut found = self.fetch(wanted, is_sorted, stages).await?;
        if !is_sorted {
            found.sort_by(|a, b| compare(index::id(a), index::id(b)));
        }
        let (by_value, mask) = (Index::new(&found, &lookup.foreign_field), Mask::including(fields));
        let shown = |at: &usize| match fields.is_empty() {
            true => found[*at].clone(),
            false => mask.document(&found[*at], &|_| String::new()),
        };
        let choose = |wanted: &Wanted<'_>| {
            // For a single match in no given order, the value as it is written goes before its other form.
            let prefers_exact = !lookup.many && sort.is_empty();
            let exact = prefers_exact.then(|| by_value.find(wanted.exact.iter().copied()));
            let mut chosen = exact.filter(|exact| !exact.is_empty()).unwrap_or_else(|| by_value.find(wanted.values()));
            chosen.truncate(self.limit().unwrap_or(usize::MAX));
            let ids = self.links(chosen.iter().map(|at| index::id(&found[*at])));
            room.take(Joined { documents: chosen.iter().map(shown).collect(), ids })
        };
        wanted.iter().map(choose).collect()
    }

    /// The documents that have a wanted value and match `query`, passed through the stages.
    pub(super) async fn fetch(
        self,
        wanted: &[Wanted<'_>],
        is_sorted: bool,
        then: Vec<RawDocumentBuf>,
    ) -> Result<Vec<Doc>, FindError> {
        let JoinStep { lookup, query, sort, .. } = self.options;
        let mut stages = Vec::from_iter(query.iter().map(|query| rawdoc! {"$match": query.source().to_owned()}));
        if is_sorted {
            let by_id = sort.iter().all(|(path, _)| path != "_id").then_some(("_id", true));
            let order = sort.iter().map(|(path, ascends)| (path.as_str(), *ascends)).chain(by_id);
            stages.push(rawdoc! {"$sort": numbers(order.map(|(path, ascends)| (path, if ascends { 1 } else { -1 })))});
        }
        stages.extend(then);
        let values = wanted.iter().flat_map(Wanted::values).collect();
        index::fetch(self.finder, (self.db, &lookup.collection), &lookup.foreign_field, values, stages).await
    }

    pub(super) fn links<'v>(self, ids: impl Iterator<Item = Value<'v>>) -> Vec<Link> {
        let links = Vec::from_iter(ids.take_while(|_| self.with_ids).map(|id| Link::id(self.db, id)));
        if links.len() > Link::MAX_IDS { vec![Link::any_id(self.db)] } else { links }
    }
}

/// Keeps `_id` and the top-level fields of these paths. MongoDB would refuse paths that overlap.
fn projection<'p>(paths: impl Iterator<Item = &'p String>) -> RawDocumentBuf {
    let names = std::collections::BTreeSet::from_iter(paths.filter_map(|path| path.split('.').next()));
    rawdoc! {"$project": numbers(names.into_iter().map(|name| (name, 1)))}
}

fn numbers<'n>(fields: impl Iterator<Item = (&'n str, i32)>) -> RawDocumentBuf {
    let mut document = RawDocumentBuf::new();
    for (name, number) in fields {
        document.append(bson::raw::CString::try_from(name).expect("a path has no NUL"), number);
    }
    document
}
