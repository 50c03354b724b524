//! Decodes the instructions that touch memory.

use super::{Atomic, Instruction, Operation, Scalar, mnemonic::Mnemonic, operands::Operands, scalar};
use crate::{
    machine::{Register, Space},
    ptx::Type,
};

pub struct Access {
    pub space: Space,
    pub address: Register,
    pub offset: u64,
    pub element: Type,
    /// What is loaded or stored, one register to an element.
    pub values: Vec<Register>,
    /// The bytes that one lane moves.
    pub bytes: usize,
    /// The instruction's number among those that touch memory.
    pub site: usize,
}

pub fn space(mnemonic: &Mnemonic) -> Space {
    let named = mnemonic.modifiers.iter().find_map(|&modifier| match modifier {
        "shared" | "shared::cta" => Some(Space::Shared),
        "local" => Some(Space::Local),
        "param" => Some(Space::Parameter),
        "global" | "const" => Some(Space::Global),
        _ => None,
    });
    named.unwrap_or(Space::Generic)
}

pub fn decode(mnemonic: &Mnemonic, operands: &mut Operands) -> Option<Operation> {
    let (element, space) = (*mnemonic.types.first()?, space(mnemonic));
    let (address_at, values_at) = match mnemonic.name {
        "st" | "red" => (0, 1),
        "atom" => (1, 2),
        _ => (1, 0),
    };
    let values = operands.vector(values_at, element.bits)?;
    let (address, offset, site) = (operands.any(address_at)?, operands.statement.offset, operands.layout.sites);
    operands.layout.sites += 1;
    let mut access = Access { space, address, offset, element, bytes: element.bytes() * values.len(), values, site };
    if !access.bytes.is_power_of_two() || access.bytes > 32 {
        return None;
    }
    Some(match (mnemonic.name, operands.constant(address_at)) {
        ("ld", Some(start)) if space == Space::Parameter => {
            Operation::LoadParameter(Box::new(Access { offset: start.wrapping_add(offset), ..access }))
        }
        ("ld" | "ldu", _) => Operation::Load(Box::new(access)),
        ("st", _) => Operation::Store(Box::new(access)),
        ("ldmatrix", _) => {
            // Each lane names one row of eight 16-bit elements.
            Operation::LoadMatrix { access: Box::new(Access { bytes: 16, ..access }), transpose: mnemonic.has("trans") }
        }
        _ if access.bytes < 4 || access.values.len() > 1 => return None,
        _ => {
            access.values.extend(operands.any(values_at + 1));
            let result = if mnemonic.name == "atom" { Some(operands.any(0)?) } else { None };
            Operation::Atomic(Box::new(Atomic { access, combine: combination(mnemonic, element)?, result }))
        }
    })
}

/// The operation that an atomic or a reduction names among its modifiers.
pub fn combination(mnemonic: &Mnemonic, element: Type) -> Option<Scalar> {
    let cut = move |value| element.truncate(value);
    mnemonic.modifiers.iter().find_map(|&name| -> Option<Scalar> {
        match name {
            "exch" => Some(Box::new(|[_, new, ..]| new)),
            "cas" => Some(Box::new(move |[old, expected, new, _]| if cut(old ^ expected) == 0 { new } else { old })),
            "inc" => Some(Box::new(move |[old, limit, ..]| if cut(old) >= cut(limit) { 0 } else { old + 1 })),
            "dec" => Some(Box::new(move |[old, limit, ..]| if old == 0 || old > cut(limit) { limit } else { old - 1 })),
            _ => scalar::function(&Mnemonic { name, modifiers: Vec::new(), types: vec![element] }),
        }
    })
}

/// The size of the instruction's store, if it may reach shared memory.
pub fn shared_store_bytes(instruction: &Instruction) -> Option<usize> {
    let access = match &instruction.operation {
        Operation::Store(access) => access,
        Operation::Atomic(atomic) => &atomic.access,
        _ => return None,
    };
    matches!(access.space, Space::Shared | Space::Generic).then_some(access.bytes)
}
