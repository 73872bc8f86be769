//! BSON's four kinds of number on one scale.

use std::cmp::Ordering;

use bson::spec::ElementType as Kind;

use crate::Value;

const DECIMAL_DIGITS: u32 = 34;

#[derive(Clone, Copy, Debug)]
pub enum Number {
    Integer(i64),
    /// A decimal's NaN and infinities are held here too.
    Double(f64),
    Decimal(Decimal),
}

/// `coefficient` × 10^`exponent`.
#[derive(Clone, Copy, Debug)]
pub struct Decimal {
    coefficient: i128,
    exponent: i32,
}

impl Number {
    pub fn of(value: Value<'_>) -> Option<Self> {
        match value.kind() {
            Kind::Int32 | Kind::Int64 => Some(Self::Integer(value.integer())),
            Kind::Double => Some(Self::Double(value.double())),
            Kind::Decimal128 => Some(Self::decode(u128::from_le_bytes(value.array()))),
            _ => None,
        }
    }

    /// IEEE 754-2008's binary integer encoding, in which a coefficient of over 34 digits means zero.
    fn decode(bits: u128) -> Self {
        let sign = if bits >> 127 == 1 { -1 } else { 1 };
        match (bits >> 122) & 0b11111 {
            0b11111 => Self::Double(f64::NAN),
            0b11110 => Self::Double(f64::INFINITY * sign as f64),
            0b11000.. => Self::Integer(0),
            _ => {
                let digits = (bits & ((1 << 113) - 1)) as i128;
                let coefficient = if digits < 10_i128.pow(DECIMAL_DIGITS) { digits * sign } else { 0 };
                Self::Decimal(Decimal { coefficient, exponent: ((bits >> 113) & 0x3fff) as i32 - 6176 })
            }
        }
    }

    pub fn is_nan(self) -> bool {
        matches!(self, Self::Double(double) if double.is_nan())
    }

    pub fn is_finite(self) -> bool {
        !matches!(self, Self::Double(double) if !double.is_finite())
    }

    /// Exact, with NaN below everything and equal to itself.
    pub fn compare(self, other: Self) -> Ordering {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a.cmp(&b),
            _ if self.is_nan() || other.is_nan() => other.is_nan().cmp(&self.is_nan()),
            (Self::Double(a), Self::Double(b)) => a.partial_cmp(&b).unwrap_or(Ordering::Equal),
            (Self::Integer(a), Self::Double(b)) => {
                i128::from(a).cmp(&(b as i128)).then(0.0.partial_cmp(&b.fract()).unwrap_or(Ordering::Equal))
            }
            (Self::Decimal(_), Self::Double(b)) if b.is_infinite() => 0.0_f64.total_cmp(&b),
            (Self::Double(_), _) => other.compare(self).reverse(),
            _ => self.decimal().compare(other.decimal()),
        }
    }

    /// Rounded towards zero, if that fits.
    pub fn truncated(self) -> Option<i64> {
        match self {
            Self::Integer(integer) => Some(integer),
            Self::Double(double) => double.is_finite().then(|| (double as i128).try_into().ok())?,
            Self::Decimal(Decimal { coefficient: 0, .. }) => Some(0),
            Self::Decimal(Decimal { coefficient, exponent }) => {
                let scale = 10_i128.checked_pow(exponent.unsigned_abs());
                let whole = match exponent {
                    ..0 => scale.map_or(0, |scale| coefficient / scale),
                    _ => coefficient.checked_mul(scale?)?,
                };
                whole.try_into().ok()
            }
        }
    }

    pub fn whole(self) -> Option<i64> {
        self.truncated().filter(|&whole| self.compare(Self::Integer(whole)).is_eq())
    }

    /// Every digit, with no exponent.
    pub fn digits(self) -> String {
        match self {
            Self::Integer(integer) => integer.to_string(),
            Self::Double(double) if double.is_infinite() => double.to_string().replace("inf", "Infinity"),
            Self::Double(double) => double.to_string(),
            Self::Decimal(Decimal { coefficient: 0, exponent: 0.. }) => "0".into(),
            Self::Decimal(Decimal { coefficient, exponent }) => {
                let places = exponent.unsigned_abs() as usize;
                if exponent >= 0 {
                    return format!("{coefficient}{}", "0".repeat(places));
                }
                let digits = format!("{:01$}", coefficient.abs(), places + 1);
                let (whole, fraction) = digits.split_at(digits.len() - places);
                format!("{}{whole}.{fraction}", if coefficient < 0 { "-" } else { "" })
            }
        }
    }

    /// A double is rounded to 34 digits, as MongoDB rounds it to compare it with a decimal.
    fn decimal(self) -> Decimal {
        match self {
            Self::Integer(integer) => Decimal { coefficient: integer.into(), exponent: 0 },
            Self::Decimal(decimal) => decimal,
            Self::Double(double) => {
                let text = format!("{double:.33e}").replace('.', "");
                let (digits, exponent) = text.split_once('e').unwrap_or_default();
                Decimal { coefficient: digits.parse().unwrap_or(0), exponent: exponent.parse().unwrap_or(0) - 33 }
            }
        }
    }
}

impl Decimal {
    fn compare(self, other: Self) -> Ordering {
        let sign = self.coefficient.signum();
        sign.cmp(&other.coefficient.signum()).then_with(|| match sign {
            0 => Ordering::Equal,
            1 => self.magnitude().cmp(&other.magnitude()),
            _ => other.magnitude().cmp(&self.magnitude()),
        })
    }

    /// The exponent and the coefficient, scaled to 34 digits. The number must not be zero.
    fn magnitude(self) -> (i32, i128) {
        let missing = DECIMAL_DIGITS - 1 - self.coefficient.abs().ilog10();
        (self.exponent - missing as i32, self.coefficient.abs() * 10_i128.pow(missing))
    }
}
