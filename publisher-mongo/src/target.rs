//! The collection that an event is written to. No I/O.

use std::{fmt, sync::Arc};

use opgate_bus::Fault;
use opgate_config::EnvTemplate;
use opgate_event::{Event, EventId, Namespace, Op, Template};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Target {
    pub db: String,
    pub collection: String,
}

/// The two halves of `collection` are rendered apart, so that a dot in a value cannot choose another database.
pub struct TargetTemplate {
    db: Template,
    collection: Template,
    state_database: String,
}

impl TargetTemplate {
    pub fn new(template: &EnvTemplate, state_database: &str) -> Result<Self, Fault> {
        Self::parse(&template.text().resolve().map_err(Fault::new)?, state_database)
    }

    pub fn parse(text: &str, state_database: &str) -> Result<Self, Fault> {
        let halves =
            |(at, _): (usize, &str)| Some((Template::parse(&text[..at]).ok()?, Template::parse(&text[at + 1..]).ok()?));
        let (db, collection) = text.match_indices('.').find_map(halves).ok_or_else(|| {
            Fault::new("the sink's `collection` is not a template for `db.collection`")
                .fix("write it as `audit.orders` or `copy.{collection}`, and check the values of its variables")
        })?;
        let template = Self { db, collection, state_database: state_database.to_owned() };
        template.fixed().transpose()?;
        Ok(template)
    }

    pub fn depends_only_on_namespace(&self) -> bool {
        [&self.db, &self.collection].into_iter().all(opgate_config::depends_only_on_namespace)
    }

    /// None if it has a placeholder.
    pub fn fixed(&self) -> Option<Result<Arc<Target>, Fault>> {
        Some(self.checked(self.db.as_literal()?.to_owned(), self.collection.as_literal()?.to_owned()))
    }

    pub fn render(&self, event: &Event) -> Result<Arc<Target>, Fault> {
        let render = |half: &Template| {
            let fault = |error| Fault::new(format!("the sink's `collection`: {error}"));
            half.render(event).map_err(|error| fault(error).fix("narrow the route's match, or change the template"))
        };
        self.checked(render(&self.db)?, render(&self.collection)?)
    }

    pub fn of_namespace(&self, namespace: &Namespace) -> Result<Arc<Target>, Fault> {
        self.render(&Event::new(EventId(0), Op::Read, Arc::new(namespace.clone())))
    }

    fn checked(&self, db: String, collection: String) -> Result<Arc<Target>, Fault> {
        let is_db = (1..64).contains(&db.len()) && !db.contains(|c: char| c.is_control() || "/\\. \"$".contains(c));
        let is_collection = !collection.is_empty() && !collection.starts_with('.') && !collection.contains(['\0', '$']);
        let cause = if !is_db || !is_collection || db.len() + collection.len() >= 255 {
            "is not a name that MongoDB allows"
        } else if db == self.state_database || opgate_mongo::is_internal(&db, &collection) {
            "belongs to MongoDB or to Opgate's state"
        } else {
            return Ok(Arc::new(Target { db, collection }));
        };
        Err(Fault::new(format!("the sink's `collection` {cause}"))
            .fix("change the template, or the values that fill it"))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.db, self.collection)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_in_its_half_of_the_name() {
        let template = TargetTemplate::parse("{document.a}.{document.b}", "opgate").unwrap();
        let render = |a: &str, b: &str| {
            let document = Some(bson::rawdoc! {"a": a, "b": b}.into());
            let target = template.render(&Event { document, ..Event::new(EventId(0), Op::Insert, Arc::default()) });
            target.ok().map(|target| target.to_string())
        };
        assert_eq!(render("shop", "fs.files").as_deref(), Some("shop.fs.files"));
        for (a, b) in
            [("shop.x", "y"), ("admin", "x"), ("opgate", "x"), ("shop", "system.js"), ("shop", "$cmd"), ("", "x")]
        {
            assert_eq!(render(a, b), None, "{a} {b}");
        }
    }
}
