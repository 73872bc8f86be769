//! Reads the options of an `elastic` sink.

use crate::check::{
    field::{Field, Fields},
    literal::Variables,
    request,
};
use crate::{Deletes, Elastic, EnvTemplate, Join, OnDrop, Patches, grammar::sink as grammar};

pub fn elastic(fields: &Fields, steps_relocate: bool) -> Option<Elastic> {
    fields.exclusive("api_key", "user");
    fields.needs("password", "user");
    let urls = fields.several("url", request::url).filter(|urls| !urls.is_empty());
    let index = fields.read("index", Field::template);
    let create = fields.optional("create", |body| body.entries().and_then(|_| body.json(Variables::Resolved)));
    let [id, routing] = ["id", "routing"].map(|key| fields.optional(key, Field::template));
    let join = fields.optional("join", join);
    let [pipeline, delete_index_pattern] =
        ["pipeline", "delete_index_pattern"].map(|key| fields.optional(key, Field::string));
    let choices = [Deletes::Stateless, Deletes::Stateful, Deletes::Ignore];
    let deletes = fields.optional("deletes", |_| fields.choice("deletes", &choices));
    let delete_protection = fields.read("delete_protection", Field::flag);
    let on_drop = fields.choice("on_drop", &[OnDrop::Keep, OnDrop::Delete]);
    let patches = fields.optional("patches", patches);
    let [user, password, api_key] = ["user", "password", "api_key"].map(|key| fields.optional(key, Field::text));
    let (timeout, tls) = (fields.read("timeout", Field::duration), request::tls(fields));

    let (index, id, routing, join) = (index?, id?, routing?, join?);
    let parent = join.as_ref().and_then(|join| join.parent.as_ref());
    let location = [Some(&index), id.as_ref(), routing.as_ref(), parent];
    let moves = steps_relocate || location.into_iter().flatten().any(EnvTemplate::depends_on_document);
    Some(Elastic {
        urls: urls?,
        index,
        create: create?,
        id,
        routing,
        join,
        pipeline: pipeline?,
        deletes: deletes?.unwrap_or(if moves { Deletes::Stateful } else { Deletes::Stateless }),
        delete_index_pattern: delete_index_pattern?,
        delete_protection: delete_protection?,
        on_drop: on_drop?,
        patches: patches?,
        user: user?,
        password: password?,
        api_key: api_key?,
        timeout: timeout?,
        tls: tls?,
    })
}

fn join(field: &Field) -> Option<Join> {
    let fields = field.section(&grammar::JOIN)?;
    let [field, name] = ["field", "name"].map(|key| fields.read(key, Field::string));
    Some(Join { parent: fields.optional("parent", Field::template)?, field: field?, name: name? })
}

fn patches(field: &Field) -> Option<Patches> {
    let fields = field.section(&grammar::PATCHES)?;
    let attribute = fields.read("attribute", Field::string);
    Some(Patches { keep: fields.count("keep")?, attribute: attribute? })
}
