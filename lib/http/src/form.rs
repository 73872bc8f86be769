//! `format: form`: a document as `a=1&b[c]=2&d[0]=3`.

use opgate_event::{MAX_DEPTH, Value, text};
use opgate_fault::Fault;
use url::form_urlencoded::byte_serialize;

pub const CONTENT_TYPE: &str = "application/x-www-form-urlencoded";
/// Each value repeats its whole path, so a form can be far larger than its document.
const MAX_BYTES: usize = 64 << 20;

pub fn encode(document: Value<'_>) -> Result<Vec<u8>, Fault> {
    if !document.is_document() {
        return Err(
            Fault::new("`format: form` needs an object to send").fix("return one from the script, or give `body`")
        );
    }
    let mut out = String::new();
    for (name, value) in document.fields() {
        write(&mut out, &mut byte_serialize(name).collect(), value, 0)?;
    }
    Ok(out.into_bytes())
}

/// `path` is encoded already.
fn write(out: &mut String, path: &mut String, value: Value<'_>, depth: usize) -> Result<(), Fault> {
    if depth > MAX_DEPTH || out.len() > MAX_BYTES {
        return Err(
            Fault::new("the form is nested too deeply, or is larger than 64 MiB").fix("send less with a `transform`")
        );
    }
    if !value.is_document() && !value.is_array() {
        out.extend([if out.is_empty() { "" } else { "&" }, path.as_str(), "="]);
        if !value.is_null() {
            out.extend(byte_serialize(text(value).as_bytes()));
        }
        return Ok(());
    }
    // The names of an array's fields are its positions.
    for (name, inner) in value.fields() {
        // Servers decode a name before they split it, so no encoding keeps a bracket from changing the path.
        if name.contains(&b'[') || name.contains(&b']') {
            return Err(Fault::new("a form cannot hold a nested field whose name has a bracket")
                .fix("rename it in a `transform`"));
        }
        let length = path.len();
        path.extend(["%5B"].into_iter().chain(byte_serialize(name)).chain(["%5D"]));
        write(out, path, inner, depth + 1)?;
        path.truncate(length);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use bson::{RawDocumentBuf, doc};
    use proptest::prelude::*;

    use super::*;

    fn pairs(document: bson::Document) -> Option<Vec<(String, String)>> {
        let raw = RawDocumentBuf::try_from(document).unwrap();
        Some(url::form_urlencoded::parse(&encode((&*raw).into()).ok()?).into_owned().collect())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_text_comes_back_as_it_was(name in "[a-c&=%+ é\\[\\]]{1,6}", value in "[a-c&=%+ é\\[\\]\r\n]{0,12}") {
            let decoded = pairs(doc! {"n": 1.5, "none": null, "list": [&value, true], "metadata": {name.as_str(): &value}});
            let nested = format!("metadata[{name}]");
            let expected = [("n", "1.5"), ("none", ""), ("list[0]", &value), ("list[1]", "true"), (&nested, &value)];
            let expected = expected.map(|(name, value)| (name.to_owned(), value.to_owned())).to_vec();
            prop_assert_eq!(decoded, (!name.contains(['[', ']'])).then_some(expected));
        }
    }
}
