//! `$bitsAllSet`, `$bitsAllClear`, `$bitsAnySet` and `$bitsAnyClear`.

use crate::{Value, number::Number};

pub struct BitTest {
    /// Position 0 is the least significant bit.
    positions: Vec<usize>,
    /// Whether every position must have the wanted value, or only one.
    every: bool,
    wanted: bool,
}

impl BitTest {
    /// None unless the operand is a mask, as a number or as binary data, or a list of positions.
    pub fn new(operator: &str, operand: Value<'_>) -> Option<Self> {
        let whole = |value| Number::of(value)?.whole().filter(|whole| *whole >= 0);
        let set_in = |mask: &[u8]| (0..mask.len() * 8).filter(|&position| bit(mask, position) == Some(true)).collect();
        let positions = if operand.is_array() {
            operand.items().map(|item| i32::try_from(whole(item)?).ok()?.try_into().ok()).collect::<Option<_>>()?
        } else if let Some((_, mask)) = operand.as_binary() {
            set_in(mask)
        } else {
            set_in(&whole(operand)?.to_le_bytes())
        };
        Some(Self { positions, every: operator.starts_with("$bitsAll"), wanted: operator.ends_with("Set") })
    }

    /// Only binary data and numbers that equal a 64-bit integer can pass.
    pub fn passes(&self, value: Value<'_>) -> bool {
        match value.as_binary() {
            Some((_, bytes)) => self.holds(bytes, false),
            None => Number::of(value).and_then(Number::whole).is_some_and(|n| self.holds(&n.to_le_bytes(), n < 0)),
        }
    }

    /// Bits beyond the end of `bytes` have the value of `sign`.
    fn holds(&self, bytes: &[u8], sign: bool) -> bool {
        let is_wanted = |&position: &usize| bit(bytes, position).unwrap_or(sign) == self.wanted;
        if self.every { self.positions.iter().all(is_wanted) } else { self.positions.iter().any(is_wanted) }
    }
}

fn bit(bytes: &[u8], position: usize) -> Option<bool> {
    bytes.get(position / 8).map(|byte| byte >> (position % 8) & 1 == 1)
}
