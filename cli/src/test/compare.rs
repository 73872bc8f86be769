//! Compares what the sinks would do with what a test expects, and shows the difference.

use opgate_config::{DeadLetter, Expectation, Expected, Preview};
use serde_json::{Value as Json, json};
use similar::TextDiff;

use super::dry_run::Action;

/// Empty if the test passes.
pub fn differences(expectations: &[Expectation], results: &[(String, Vec<Action>)]) -> String {
    let mut report = String::new();
    for (name, previews) in results {
        let own = expectations.iter().find(|it| name.split_once('/') == Some((&it.route, &it.sink)));
        let expected = own.map_or(&[][..], |own| &own.results);
        let wanted = layout(expected.iter().map(wanted));
        let actual = layout(previews.iter().enumerate().map(|(at, preview)| seen(preview, expected.get(at))));
        if wanted != actual {
            report += &format!("  {name} (- expected, + actual)\n");
            for change in TextDiff::from_lines(&wanted, &actual).iter_all_changes() {
                report += &format!("  {} {}", change.tag(), change.value());
            }
        }
    }
    report
}

fn wanted(expected: &Expected) -> Json {
    let Expected { body, url, method, headers, index, id, topic, key, subject, removed, dead_letter } = expected;
    let dead_letter = dead_letter.as_ref().map(|letter| match letter {
        DeadLetter::Is(is) => json!(is),
        DeadLetter::Containing(text) => json!(text),
    });
    let mut all = given(json!({
        "topic": topic, "key": key, "subject": subject,
        "url": url, "method": method, "index": index, "id": id, "removed": removed, "dead_letter": dead_letter,
    }));
    if let Some(headers) = headers {
        all["headers"] = headers.iter().cloned().collect();
    }
    if let Some(body) = body {
        all["body"] = body.clone();
    }
    all
}

/// The preview, reduced to the keys that the test gives. A value that matches is copied from the expectation, so that
/// it does not show in the diff.
fn seen(preview: &Action, expected: Option<&Expected>) -> Json {
    let all = describe(preview);
    let Some(expected) = expected else { return all };
    let mut seen = wanted(expected);
    for (key, value) in seen.as_object_mut().into_iter().flatten() {
        let holds = match (key.as_str(), preview, &*value) {
            ("url", Ok(request), Json::String(url)) => request.has_url(url),
            ("dead_letter", Err(fault), Json::String(text)) => fault.cause().contains(text),
            ("dead_letter", Err(_), Json::Bool(is)) => *is,
            _ => false,
        };
        if !holds {
            let is_flag = matches!(key.as_str(), "removed" | "dead_letter");
            *value = all.get(key).cloned().unwrap_or(if is_flag { false.into() } else { Json::Null });
        }
    }
    if let (Ok(request), Some(headers)) = (preview, &expected.headers) {
        seen["headers"] = headers.iter().map(|(name, value)| (name.clone(), request.header(name, value))).collect();
    }
    if let Some(cause) = all.get("dead_letter").filter(|_| expected.dead_letter.is_none()) {
        seen["dead_letter"] = cause.clone();
    }
    seen
}

fn describe(preview: &Action) -> Json {
    // Only JSON nested too deeply for a test to spell out fails to parse.
    let parse = |body: &Vec<u8>| serde_json::from_slice(body).unwrap_or_else(|_| json!(String::from_utf8_lossy(body)));
    given(match preview {
        Ok(Preview { url, method, index, id, topic, key, subject, body, removed, .. }) => json!({
            "topic": topic, "key": key, "subject": subject,
            "url": url, "method": method, "index": index, "id": id, "body": body.as_ref().map(parse),
            "removed": removed.then_some(true),
        }),
        Err(fault) => json!({"dead_letter": fault.cause()}),
    })
}

fn given(mut object: Json) -> Json {
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    object
}

/// Prints equal values identically, whatever the order of their keys and the form of their numbers.
fn layout(results: impl Iterator<Item = Json>) -> String {
    let lines = |mut result: Json| {
        result.sort_all_objects();
        make_whole(&mut result);
        format!("{result:#}\n")
    };
    results.map(lines).collect()
}

fn make_whole(value: &mut Json) {
    match value {
        Json::Array(items) => items.iter_mut().for_each(make_whole),
        Json::Object(fields) => fields.values_mut().for_each(make_whole),
        Json::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().filter(|n| n.fract() == 0.0 && n.abs() < i64::MAX as f64) {
                *value = (whole as i64).into();
            }
        }
        _ => {}
    }
}
