//! The `unwind` step.

use opgate_event::{Op, Part, Template};

use crate::{Route, component::*};

pub(super) static KEYS: Section = Section {
    name: "unwind",
    about: "Makes one document of each item of an array, and deletes it when the item goes.",
    keys: &[
        required("path", Text, "The array, which is left out of the new documents."),
        optional("as", Text, "The field that takes the item. By default `path`."),
        required("id", Text, "A template for the new document's `_id`, such as `{document.variant.sku}`."),
        optional("parent_id", Text, "A field that takes the `_id` of the original document."),
    ],
};

/// These find a document in MongoDB by its key, and an item is not there.
const NOT_FOR_ITEMS: [&str; 4] = ["full_document", "join", "debounce", "timer"];

#[derive(Clone, Debug, PartialEq)]
pub struct Unwind {
    pub path: String,
    /// `as`
    pub into: String,
    pub id: Template,
    pub parent_id: Option<String>,
}

impl StepType for Unwind {
    fn read(fields: &Fields, earlier: &[Step]) -> Option<Self> {
        if earlier.iter().any(|step| step.unwinds()) {
            let help = "flatten the nested arrays into one with a `map` step, and unwind that";
            fields.whole.report("a route can have only one `unwind` step", help);
        }
        if earlier.iter().any(|step| matches!(step, Step::Transform(_))) {
            fields
                .whole
                .report("`unwind` follows a `transform`, so every item would get one payload", "put `unwind` first");
        }
        let path = fields.read("path", path_beside_id);
        let [into, parent_id] = ["as", "parent_id"].map(|key| fields.optional(key, path_beside_id));
        let into = into.and_then(|into| into.or(path.clone()));
        let id = fields.read("id", |field| id(field, into.as_deref()));
        Some(Unwind { path: path?, into: into?, id: id?, parent_id: parent_id? })
    }

    fn rescan_key(&self) -> Option<Vec<String>> {
        Some(vec![
            self.path.clone(),
            self.into.clone(),
            self.id.to_string(),
            self.parent_id.clone().unwrap_or_default(),
        ])
    }

    fn shapes_documents(&self) -> bool {
        true
    }

    fn unwinds(&self) -> bool {
        true
    }
}

impl Route {
    /// Whether its sinks get items, whose keys are not those of documents in MongoDB.
    pub fn unwinds(&self) -> bool {
        self.steps.iter().any(|step| step.unwinds())
    }

    /// Whether the steps must get this event even if it is excluded, and no sink does: its items are deleted everywhere.
    pub fn may_remove_items(&self, event: &Event) -> bool {
        let is_addressed = || self.sinks.iter().any(|sink| event.is_for(&self.id, &sink.id));
        event.op.is_document() && event.op != Op::Insert && self.unwinds() && is_addressed()
    }

    /// Reports the steps that cannot work where they stand. `steps` is the route's list of them.
    pub(crate) fn check_unwind(&self, steps: &Field, lacks_documents: bool) {
        let Some(at) = self.steps.iter().position(|step| step.unwinds()) else { return };
        let (earlier, later) = self.steps.split_at(at);
        for name in later.iter().map(Step::name).filter(|name| NOT_FOR_ITEMS.contains(name)) {
            steps.report(format!("`{name}` cannot follow `unwind`"), "put it before `unwind`");
        }
        let is_fetched = earlier.iter().any(|step| step.fetches_documents());
        if lacks_documents && !is_fetched && self.matcher.has_op(Op::Update) {
            steps.report(
                format!("`unwind` needs an update's document, but source `{}` has `documents: none`", self.source),
                "set `documents: lookup`, or put a `full_document` step before it",
            );
        }
    }
}

fn path_beside_id(field: &Field) -> Option<String> {
    match field.path()? {
        path if path.split('.').next() == Some("_id") => {
            field.fail(format!("`{}` cannot be in `_id`, which takes the item's id", field.key), "choose another field")
        }
        path => Some(path),
    }
}

/// `into` is the field that holds the item, if that is valid.
fn id(field: &Field, into: Option<&str>) -> Option<Template> {
    field.template()?;
    let Ok(template) = Template::parse(&field.resolved()?) else {
        return field.invalid("a valid template", "a variable's value must not hold a single brace");
    };
    let into = into?;
    let is_within = |inner: &str, outer: &str| format!("{inner}.").starts_with(&format!("{outer}."));
    let mut uses_item = false;
    for part in template.parts() {
        match part {
            Part::Placeholder { root: "document", path } => {
                uses_item |= path.is_none_or(|path| is_within(path, into) || is_within(into, path));
            }
            Part::Literal(_) | Part::Placeholder { root: "key" | "db" | "collection" | "source", .. } => {}
            Part::Placeholder { root, .. } => {
                let help = "use only `document`, `key`, `db`, `collection` and `source`";
                return field.fail(format!("`id` uses `{{{root}}}`, so an item's id would differ by event"), help);
            }
        }
    }
    if !uses_item {
        let help = format!("use a field of the item, as in `{{document.{into}.sku}}`");
        return field.fail("`id` is the same for all items of a document", help);
    }
    Some(template)
}
