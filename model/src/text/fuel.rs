//! Charges a render for the work that the template engine cannot see: that of our own filters and of Python's methods.

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

const BYTES_PER_UNIT: usize = 64;
const MAX_DEPTH: usize = 256;

pub(super) fn charge_bytes(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(1 + (bytes / BYTES_PER_UNIT) as u64)
}

/// Pays for going through all of a value. Lists can share their items, so a cheap one can be of any size.
pub(super) fn charge_value(state: &State, value: &Value) -> Result<(), Error> {
    charge_nested(state, value, 0)
}

fn charge_nested(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    charge_bytes(state, value.as_str().map_or(0, str::len))?;
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
        return Ok(());
    }
    if depth == MAX_DEPTH {
        return Err(Error::new(ErrorKind::InvalidOperation, format!("a value nests more than {MAX_DEPTH} deep")));
    }
    for item in value.try_iter()? {
        charge_nested(state, &item, depth + 1)?;
        if value.kind() == ValueKind::Map {
            charge_nested(state, &value.get_item(&item)?, depth + 1)?;
        }
    }
    Ok(())
}
