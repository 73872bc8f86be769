//! What a bucket holds for one group: a count, and sums in exact decimal arithmetic.

use std::{
    fmt,
    ops::{AddAssign, Neg},
    sync::Arc,
};

/// Digits after the point. Any further ones are cut off, the same way each time, so a value can be taken out again.
const PLACES: usize = 36;
const ONE: i128 = 10_i128.pow(PLACES as u32);
/// Leaves room for ten thousand million of the largest value.
const MAX_WHOLE_DIGITS: usize = 28;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub count: i64,
    /// By name, in no order. A sum that is missing is 0.
    pub sums: Vec<(Arc<str>, Amount)>,
}

/// `whole + fraction / ONE`, where `fraction` is at least 0 and less than `ONE`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    whole: i128,
    fraction: i128,
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        self.count += other.count;
        for (name, amount) in &other.sums {
            match self.sums.iter_mut().find(|sum| sum.0 == *name) {
                Some((_, sum)) => *sum += *amount,
                None => self.sums.push((name.clone(), *amount)),
            }
        }
    }

    #[must_use]
    pub fn negated(&self) -> Self {
        Self { count: -self.count, sums: self.sums.iter().map(|(name, amount)| (name.clone(), -*amount)).collect() }
    }

    pub fn sum(&self, name: &str) -> Amount {
        self.sums.iter().find(|sum| *sum.0 == *name).map(|sum| sum.1).unwrap_or_default()
    }

    pub fn is_zero(&self) -> bool {
        self.count == 0 && self.sums.iter().all(|sum| sum.1 == Amount::default())
    }
}

impl Amount {
    pub const BYTES: usize = 32;

    /// Reads digits with no exponent, such as `-12.50`. None for anything else, and from 10^28 up.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.strip_prefix('-').unwrap_or(text);
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        if whole.len() > MAX_WHOLE_DIGITS || !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let padded = fraction.bytes().chain(std::iter::repeat(b'0')).take(PLACES);
        let fraction = padded.fold(0, |number, digit| number * 10 + i128::from(digit - b'0'));
        let amount = Self { whole: whole.parse().ok()?, fraction };
        Some(if digits.len() < text.len() { -amount } else { amount })
    }

    pub fn to_bytes(self) -> impl Iterator<Item = u8> {
        self.whole.to_le_bytes().into_iter().chain(self.fraction.to_le_bytes())
    }

    /// None if the bytes are damaged.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let ([whole, fraction], []) = bytes.as_chunks() else { return None };
        let amount = Self { whole: i128::from_le_bytes(*whole), fraction: i128::from_le_bytes(*fraction) };
        (0..ONE).contains(&amount.fraction).then_some(amount)
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        let fraction = self.fraction + other.fraction;
        let carry = i128::from(fraction >= ONE);
        *self =
            Self { whole: self.whole.wrapping_add(other.whole).wrapping_add(carry), fraction: fraction - carry * ONE };
    }
}

impl Neg for Amount {
    type Output = Self;

    fn neg(self) -> Self {
        match self.fraction {
            0 => Self { whole: self.whole.wrapping_neg(), fraction: 0 },
            fraction => Self { whole: self.whole.wrapping_neg().wrapping_sub(1), fraction: ONE - fraction },
        }
    }
}

/// As a JSON number, with every digit.
impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, Self { whole, fraction }) = if self.whole < 0 { ("-", -*self) } else { ("", *self) };
        match fraction {
            0 => write!(f, "{sign}{whole}"),
            _ => write!(f, "{sign}{whole}.{}", format!("{fraction:0PLACES$}").trim_end_matches('0')),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The reference counts in thousandths.
    #[test]
    fn sums_are_exact_in_any_order() {
        let text = |number: i128| {
            let digits =
                format!("{}{}.{:03}", if number < 0 { "-" } else { "" }, number.abs() / 1000, number.abs() % 1000);
            digits.trim_end_matches('0').trim_end_matches('.').to_owned()
        };
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let most = 10_i128.pow(random.u32(1..31));
            let (mut sum, mut expected) = (Amount::default(), 0);
            for _ in 0..50 {
                let (number, is_taken_out) = (random.i128(1 - most..most), random.bool());
                let amount = Amount::parse(&text(number)).unwrap();
                sum += if is_taken_out { -amount } else { amount };
                expected += if is_taken_out { -number } else { number };
                sum = Amount::from_bytes(&Vec::from_iter(sum.to_bytes())).unwrap();
                assert_eq!(sum.to_string(), text(expected), "seed {seed}");
            }
        }
    }

    #[test]
    fn only_finite_numbers_of_a_bounded_size_are_amounts() {
        for text in ["NaN", "Infinity", "-Infinity", "", "-", "1e3", "+1", "1.2.3", &"9".repeat(29)] {
            assert_eq!(Amount::parse(text), None, "{text}");
        }
        assert_eq!(Amount::parse(&format!("-0.{}1", "0".repeat(PLACES))), Some(Amount::default()));
    }
}
