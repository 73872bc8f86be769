//! What a `stats` sink cannot count without documents gets a warning.

use super::*;

#[test]
fn a_sink_that_needs_an_updates_document_gets_a_warning() {
    const MAP: &str = "{map: {script: 'd => d'}}";
    for (steps, options, expected) in [
        ("", "", None),
        ("", "count: documents, time: at, dimensions: {s: s}", None),
        ("", "dimensions: {s: s}", Some("every dimension null")),
        ("", "count: documents, keep: [s]", Some("`keep`")),
        (MAP, "count: documents", Some("cannot pass the `map` step")),
        (&format!("{MAP}, full_document"), "count: documents", Some("without passing the `map` step")),
        (&format!("full_document, {MAP}"), "count: documents, keep: [s]", None),
    ] {
        let route =
            with_route(&format!("match: {{namespace: a.b}}, steps: [{steps}], sinks: [{{stats: {{{options}}}}}]"));
        let warnings =
            |text: &str| check(text).unwrap().warnings.list.iter().map(ToString::to_string).collect::<String>();
        assert_eq!(warnings(&route), "");
        let said = warnings(&route.replace("{uri:", "{documents: none, uri:"));
        assert!(expected.map_or(said.is_empty(), |expected| said.contains(expected)), "{steps} {options}: {said}");
    }
}
