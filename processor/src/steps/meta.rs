//! `_meta_monstache`, the field by which a mapped document says where an index puts it.

use opgate_event::{Doc, DocBuilder, Event, Location, Value, text};

use crate::batch::Misuse;

const META: &str = "_meta_monstache";

/// Sets the event's document, without `_meta_monstache`. That field's settings go into the event's location.
pub fn replace_document(event: &mut Event, document: Doc) -> Result<(), Misuse> {
    let Some(meta) = document.value().get(META) else {
        event.document = Some(document);
        return Ok(());
    };
    if meta.is_document() {
        read(meta, event.location.get_or_insert_default())?;
    } else if !meta.is_null() {
        return Err((format!("`{META}` is not an object"), "write it as in `{index: 'orders'}`"));
    }
    let mut rest = DocBuilder::with_capacity(document.as_bytes().len());
    for (name, value) in document.value().fields().filter(|(name, _)| *name != META.as_bytes()) {
        rest.push(name, value);
    }
    event.document = Some(rest.finish().into());
    Ok(())
}

fn read(meta: Value, location: &mut Location) -> Result<(), Misuse> {
    for (name, value) in meta.fields().filter(|(_, value)| !value.is_null()) {
        match name {
            b"index" => location.index = Some(text(value)),
            b"id" => location.id = Some(text(value)),
            b"routing" => location.routing = Some(text(value)),
            b"parent" => location.parent = Some(text(value)),
            b"pipeline" => location.pipeline = Some(text(value)),
            b"versionType" => location.version_type = Some(text(value)),
            b"version" => {
                let version = text(value).parse().ok().filter(|version| *version >= 0);
                let wrong = || (format!("`{META}.version` is not a whole number from 0 up"), "correct the script");
                location.version = Some(version.ok_or_else(wrong)?);
            }
            b"skip" => location.skip = value.as_bool() != Some(false) && value.as_i64() != Some(0),
            // Scripts written for monstache set these. They have no effect on a write that replaces the whole document.
            b"type" | b"retryOnConflict" => {}
            _ => {
                let cause = format!("`{META}` has the unknown key `{:.40}`", String::from_utf8_lossy(name));
                return Err((cause, "use index, id, routing, parent, pipeline, version, versionType or skip"));
            }
        }
    }
    Ok(())
}
