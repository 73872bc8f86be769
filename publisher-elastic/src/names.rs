//! Index names that the server accepts, whatever text they are made from.

use xxhash_rust::xxh3::xxh3_64;

const MAX_BYTES: usize = 255;
const FORBIDDEN: &str = "\\/*?\"<>| ,#:";

/// Lower-cases, and replaces what a name cannot hold. A valid name stays as it is.
///
/// Names that begin with a dot belong to the server. One is allowed only if the config has the dot (`dotted`).
pub fn index_name(wanted: &str, dotted: bool) -> String {
    let allowed = |c: char| if FORBIDDEN.contains(c) || c.is_control() { '_' } else { c };
    let mut name: String = wanted.to_lowercase().chars().map(allowed).collect();
    let reserved = name.starts_with('.') && (!dotted || name == "." || name == "..");
    if name.is_empty() || name.starts_with(['-', '_', '+']) || reserved {
        name.insert(0, 'x');
    }
    if name.len() > MAX_BYTES {
        let hash = format!("-{:016x}", xxh3_64(name.as_bytes()));
        name.truncate(name.floor_char_boundary(MAX_BYTES - hash.len()));
        name.push_str(&hash);
    }
    name
}

/// The alias of an index that a reindex created. Any other name is returned unchanged.
pub fn served_name(index: &str) -> &str {
    let is_stamp = |stamp: &str| stamp.len() == 16 && stamp.bytes().all(|byte| byte.is_ascii_digit());
    index.rsplit_once("--r").filter(|(_, stamp)| is_stamp(stamp)).map_or(index, |(name, _)| name)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_are_made_valid() {
        for (wanted, name) in [("Shop.Items", "shop.items"), ("shop.a b", "shop.a_b"), ("_all", "x_all"), ("*", "x_")] {
            assert_eq!(index_name(wanted, false), name);
        }
        assert_eq!(index_name(".security", false), "x.security");
        assert_eq!(index_name(".mine", true), ".mine");
    }

    #[test]
    fn only_a_whole_stamp_marks_a_rebuilt_index() {
        assert_eq!(served_name("a--r1--r1798228000000123"), "a--r1");
        assert_eq!(served_name("a--r1"), "a--r1");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_text_gives_a_name_that_needs_no_second_change(wanted in "\\PC{0,300}") {
            let name = index_name(&wanted, false);
            prop_assert!(name.len() <= MAX_BYTES && !name.contains(|c| FORBIDDEN.contains(c)));
            prop_assert_eq!(index_name(&name, false), name);
        }
    }
}
