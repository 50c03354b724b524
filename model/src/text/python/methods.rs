//! Python's methods of strings, lists and dictionaries. Those that change a value fail, as in Jinja's sandbox.

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::{invalid, strings};
use crate::text::fuel;

pub(super) fn call(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    // A dictionary's methods only look up or list its entries.
    let receiver = Some(value).filter(|value| value.kind() != ValueKind::Map);
    receiver.into_iter().chain(arguments).try_for_each(|value| fuel::charge_value(state, value))?;
    if let Some(text) = value.as_str()
        && let Some(result) = strings::call(state, text, name, arguments)?
    {
        return Ok(result);
    }
    match (value.kind(), name, arguments) {
        (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, "copy", []) => Ok(value.clone()),
        (ValueKind::Seq | ValueKind::Iterable, "index", [wanted]) => {
            let index = value.try_iter()?.position(|item| item == *wanted);
            index.map(Value::from).ok_or_else(|| invalid("`index` does not find the item in the list"))
        }
        (ValueKind::Iterable, "count", [wanted]) => Ok(value.try_iter()?.filter(|item| item == wanted).count().into()),
        _ => pycompat::unknown_method_callback(state, value, name, arguments),
    }
}
