//! A warp's register file.

/// One bit for each lane.
pub type Mask = u32;

/// A narrow register is one row, and a wide one (64 bits) is two rows read as one array.
#[derive(Clone, Copy, Default)]
pub struct Register {
    pub row: u32,
    pub is_wide: bool,
}

impl Register {
    /// Adds a register to a file of `rows` rows.
    pub fn append(rows: &mut u32, is_wide: bool) -> Self {
        let row = *rows;
        *rows += 1 + is_wide as u32;
        Self { row, is_wide }
    }
}

/// What a lane of a register can be read as. `()` stands for an operand that an instruction does not have.
///
/// # Safety
/// The type has 0, 4 or 8 bytes and no padding, and any bits are a value of it.
pub unsafe trait Value: Copy + Default + 'static {}

macro_rules! values {
    ($($name:ty),*) => {$(
        // SAFETY: these are plain numbers of those sizes.
        unsafe impl Value for $name {}
    )*};
}
values!((), u32, i32, f32, u64, i64, f64);

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Row([u32; 32]);

pub struct Registers(Vec<Row>);

impl Registers {
    /// Every bit starts set, so a register that was never written is a NaN or a wild address.
    pub fn new(rows: u32) -> Self {
        Self(vec![Row([u32::MAX; 32]); rows as usize])
    }

    #[inline(always)]
    pub fn read<T: Value>(&self, register: Register) -> &[T; 32] {
        let start = register.row as usize;
        let rows = &self.0[start..start + size_of::<T>() / 4];
        // SAFETY: the rows have the array's size and more than its alignment, and any bits are a `T`.
        unsafe { &*rows.as_ptr().cast() }
    }

    #[inline(always)]
    pub fn write<T: Value>(&mut self, register: Register, mask: Mask, values: &[T; 32]) {
        let start = register.row as usize;
        let rows = &mut self.0[start..start + size_of::<T>() / 4];
        // SAFETY: as in `read`, and a `T` has no padding to leave in the rows.
        let lanes: &mut [T; 32] = unsafe { &mut *rows.as_mut_ptr().cast() };
        if mask == Mask::MAX {
            *lanes = *values;
        } else {
            for lane in 0..32 {
                lanes[lane] = if mask & 1 << lane != 0 { values[lane] } else { lanes[lane] };
            }
        }
    }

    /// Reads a register of either width.
    #[inline(always)]
    pub fn read_bits(&self, register: Register) -> [u64; 32] {
        if register.is_wide {
            return *self.read(register);
        }
        let narrow = self.read::<u32>(register);
        lanes(|lane| narrow[lane] as u64)
    }

    /// Writes a register of either width.
    #[inline(always)]
    pub fn write_bits(&mut self, register: Register, mask: Mask, values: &[u64; 32]) {
        if register.is_wide {
            self.write(register, mask, values);
        } else {
            self.write(register, mask, &lanes(|lane| values[lane] as u32));
        }
    }

    /// The lanes in which a predicate is true.
    #[inline(always)]
    pub fn truth(&self, predicate: Register) -> Mask {
        let mut mask = 0;
        for (lane, value) in self.read::<u32>(predicate).iter().enumerate() {
            mask |= (value & 1) << lane;
        }
        mask
    }
}

/// Like `array::from_fn`, but always inlined, so that it is compiled with its caller's processor features.
#[inline(always)]
pub fn lanes<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; 32] {
    let mut values = [T::default(); 32];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

#[inline(always)]
pub fn each_lane(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize & 31);
        mask &= mask.wrapping_sub(1);
        lane
    })
}
