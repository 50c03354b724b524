//! PTX's scalar types.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Unsigned integers, untyped bits and predicates.
    Unsigned,
    Signed,
    Float,
    BrainFloat,
    TensorFloat,
}

/// A register's bits above its instruction's type are junk, so every reader truncates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Type {
    pub kind: Kind,
    pub bits: u32,
    /// Two 16-bit floats in one register.
    pub paired: bool,
}

impl Type {
    pub const F32: Self = Self::new(Kind::Float, 32);
    pub const F64: Self = Self::new(Kind::Float, 64);

    pub const fn new(kind: Kind, bits: u32) -> Self {
        Self { kind, bits, paired: false }
    }

    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::new(Kind::Unsigned, 1),
            "b8" | "b16" | "b32" | "b64" | "u8" | "u16" | "u32" | "u64" => {
                Self::new(Kind::Unsigned, name[1..].parse().ok()?)
            }
            "s8" | "s16" | "s32" | "s64" => Self::new(Kind::Signed, name[1..].parse().ok()?),
            "f16" | "f32" | "f64" => Self::new(Kind::Float, name[1..].parse().ok()?),
            "bf16" => Self::new(Kind::BrainFloat, 16),
            "tf32" => Self::new(Kind::TensorFloat, 32),
            "f16x2" | "bf16x2" => Self { paired: true, ..Self::parse(name.strip_suffix("x2")?)? },
            _ => return None,
        })
    }

    pub fn bytes(self) -> usize {
        (self.bits as usize / 8) << self.paired as usize
    }

    pub fn is_float(self) -> bool {
        !matches!(self.kind, Kind::Unsigned | Kind::Signed)
    }

    pub fn is_signed(self) -> bool {
        self.kind == Kind::Signed
    }

    #[inline(always)]
    pub fn truncate(self, value: u64) -> u64 {
        value & (u64::MAX >> (64 - self.bits))
    }

    /// Extends with the sign or with zeros, as the type asks.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        let sign = (self.is_signed() as u64) << (self.bits - 1);
        (self.truncate(value) ^ sign).wrapping_sub(sign)
    }

    /// The number that an integer of this type stands for.
    pub fn integer(self, value: u64) -> i128 {
        if self.is_signed() { self.extend(value) as i64 as i128 } else { self.truncate(value) as i128 }
    }

    /// The integer of this type that is nearest to `value`.
    pub fn saturate(self, value: i128) -> u64 {
        let lowest = if self.is_signed() { -(1i128 << (self.bits - 1)) } else { 0 };
        value.clamp(lowest, lowest + (1 << self.bits) - 1) as u64
    }
}
