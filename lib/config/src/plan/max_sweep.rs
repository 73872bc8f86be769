//! How much of a mirror one scan may remove without being confirmed.

use std::fmt;

use crate::check::field::Field;

/// A share, in hundredths of a percent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MaxSweep(u16);

impl MaxSweep {
    /// A scan may always remove fewer documents than this, so that a small mirror needs no confirmations.
    pub const ALWAYS_ALLOWED: u64 = 10;

    pub(crate) fn read(field: &Field) -> Option<Self> {
        field.parsed("a valid share", "write a percentage from `0%` to `100%`, such as `25%`", Self::parse)
    }

    fn parse(text: &str) -> Option<Self> {
        let percent: f64 = text.strip_suffix('%')?.trim().parse().ok()?;
        (0.0..=100.0).contains(&percent).then(|| Self((percent * 100.0).round() as u16))
    }

    /// Whether a scan may remove `count` of `total` documents.
    pub fn allows(self, count: u64, total: u64) -> bool {
        count < Self::ALWAYS_ALLOWED || u128::from(count) * 10_000 <= u128::from(total) * u128::from(self.0)
    }
}

impl fmt::Display for MaxSweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", f64::from(self.0) / 100.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_more_than_the_share_and_at_least_ten_is_too_much() {
        for (share, count, total, allowed) in [
            ("25%", 25, 100, true),
            ("25%", 26, 100, false),
            ("25%", 9, 9, true),
            ("0%", 10, 1_000_000, false),
            ("0.5%", 50, 10_000, true),
            ("100%", 500, 500, true),
        ] {
            assert_eq!(MaxSweep::parse(share).unwrap().allows(count, total), allowed, "{share}: {count} of {total}");
        }
        for text in ["25", "0.25", "101%", "-1%", "NaN%", "%"] {
            assert_eq!(MaxSweep::parse(text), None, "{text}");
        }
    }
}
