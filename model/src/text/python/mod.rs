//! Where the template engine differs from Jinja2 and Python. A prompt must equal theirs to the character, because the
//! model was trained on it.

mod arguments;
mod filters;
mod json;
mod methods;
mod print;
mod strings;

use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value, functions};
use minijinja_contrib::globals;

/// `str.isspace`, which also counts the four ASCII separators.
pub(super) fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

pub(super) fn add_to(environment: &mut Environment) {
    environment.set_formatter(print::formatter);
    environment.set_unknown_method_callback(methods::call);
    filters::add_to(environment);
    environment.add_test("iterable", |value: &Value| is_sequence(value) || value.kind() == ValueKind::Iterable);
    environment.add_test("sequence", is_sequence);
    environment.add_test("callable", is_callable);
    environment.add_function("joiner", globals::joiner);
    environment.add_function("cycler", |items: Rest<Value>| globals::cycler(items.0));
    environment.add_function("dict", dict);
    environment.add_function("namespace", |state: &State, items: Option<Value>, more: Kwargs| {
        functions::namespace(Some(dict(state, items, more)?.into()))
    });
}

/// Whatever has a length and can be indexed, which Jinja's undefined value has and can.
fn is_sequence(value: &Value) -> bool {
    // A slice is a lazy value to the engine.
    let is_slice = value.kind() == ValueKind::Iterable && value.len().is_some();
    is_slice || matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
}

fn is_callable(value: &Value) -> bool {
    let is_macro = || value.to_string().starts_with("<macro ");
    match value.kind() {
        ValueKind::Undefined | ValueKind::Plain => true,
        ValueKind::Map => value.get_attr("caller").is_ok_and(|flag| flag.kind() == ValueKind::Bool) && is_macro(),
        _ => false,
    }
}

/// Also takes a list of pairs.
fn dict(state: &State, items: Option<Value>, more: Kwargs) -> Result<Value, Error> {
    let Some(pairs) = items.as_ref().filter(|items| matches!(items.kind(), ValueKind::Seq | ValueKind::Iterable))
    else {
        return functions::dict(items, more);
    };
    super::fuel::charge_value(state, pairs)?;
    let pair = |pair: Value| Ok((pair.get_item_by_index(0)?, pair.get_item_by_index(1)?));
    let pairs = pairs.try_iter()?.map(pair).collect::<Result<Vec<_>, Error>>()?;
    functions::dict(Some(Value::from_pairs(pairs)), more)
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}
