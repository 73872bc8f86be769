//! Gives each request its own headers and body, from the sink's templates and from what a `target` script returned.

use std::sync::Arc;

use opgate_bus::{Failure, Fault};
use opgate_config::RESERVED_HEADERS;
use opgate_event::{Doc, DocBuilder, Event, Value, text};
use opgate_http::{Content, Header, checked_header, has_body, header::HeaderName};

use crate::destination::Addresses;

/// The `headers` and `body` of one of a script's results, checked. None if it has neither.
pub fn extras(item: Value<'_>) -> Result<Option<Doc>, Fault> {
    let given = ["headers", "body"].map(|key| item.get(key).filter(|value| !value.is_null()).map(|value| (key, value)));
    if given.iter().all(Option::is_none) {
        return Ok(None);
    }
    let extras = given.into_iter().flatten().fold(DocBuilder::new(), |extras, (key, value)| extras.with(key, value));
    let extras = Doc::from(extras.finish());
    chosen_headers(&extras)?;
    Ok(Some(extras))
}

fn chosen_headers(extras: &Doc) -> Result<Vec<Header>, Fault> {
    let Some(headers) = extras.value().get("headers") else { return Ok(Vec::new()) };
    let misused = |what: &str| Fault::new(format!("`target` returned {what}")).fix("correct the script's `headers`");
    if !headers.is_document() {
        return Err(misused("`headers` that are not an object"));
    }
    let header = |(name, value): (&[u8], Value<'_>)| {
        let name = HeaderName::from_bytes(name).map_err(|_| misused("a header whose name is not valid"))?;
        // With `host`, a script could reach a site that `allow_hosts` does not list.
        if name == "host" || RESERVED_HEADERS.contains(&name.as_str()) {
            return Err(misused(&format!("the header `{name}`, which Opgate sets itself")));
        }
        checked_header(name, &text(value))
    };
    headers.fields().filter(|(_, value)| !value.is_null()).map(header).collect()
}

/// Fills in an event's requests. If one cannot be made, none is sent.
pub fn complete(content: &Content, event: &Event, addresses: &mut Addresses<'_>) {
    let Ok(all) = addresses else { return };
    if content.is_plain() && all.iter().all(|(_, address)| address.extras.is_none()) {
        return;
    }
    let mut fill = || {
        let (headers, mut shared) = (content.headers(event)?, None::<Arc<[u8]>>);
        for (_, address) in all.to_mut() {
            address.headers.clone_from(&headers);
            address.headers.extend(address.extras.as_ref().map(chosen_headers).transpose()?.unwrap_or_default());
            address.body = match address.extras.as_ref().and_then(|extras| extras.value().get("body")) {
                _ if !has_body(&address.method) => None,
                Some(body) => Some(content.encode(body)?.into()),
                None if content.is_plain_json() => None,
                None if shared.is_some() => shared.clone(),
                None => Some(shared.insert(content.body(event)?.into()).clone()),
            };
        }
        Ok::<_, Fault>(())
    };
    if let Err(fault) = fill() {
        *addresses = Err(Failure::DeadLetter(fault).into());
    }
}
