//! A call's arguments, any of which Python takes by position or by name.

use minijinja::value::{Kwargs, Rest, ValueOrKwargs};
use minijinja::{Error, ErrorKind, Value};

use super::invalid;

/// All that a filter is given after its value.
pub(super) type Given = Rest<ValueOrKwargs>;

/// An argument that was left out, or is `None`, has no value.
pub(super) struct Argument {
    name: &'static str,
    pub value: Option<Value>,
}

pub(super) fn bind<const N: usize>(given: &[Value], names: [&'static str; N]) -> Result<[Argument; N], Error> {
    let (by_name, by_position) = match given.split_last() {
        Some((last, others)) if last.is_kwargs() => (Some(Kwargs::try_from(last.clone())?), others),
        _ => (None, given),
    };
    if by_position.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let arguments = std::array::from_fn(|index| {
        let name = names[index];
        let value = by_position.get(index).cloned().or_else(|| by_name.as_ref()?.get::<Value>(name).ok());
        Argument { name, value: value.filter(|value| !value.is_none() && !value.is_undefined()) }
    });
    by_name.as_ref().map_or(Ok(()), Kwargs::assert_all_used)?;
    Ok(arguments)
}

/// For a filter of the engine's own that takes its options only by name.
pub(super) fn named<const N: usize>(given: Given, names: [&'static str; N]) -> Result<Kwargs, Error> {
    let arguments = bind(&given.into_values(), names)?;
    Ok(arguments.into_iter().filter_map(|argument| Some((argument.name, argument.value?))).collect())
}

impl Argument {
    pub fn flag(&self) -> bool {
        self.value.as_ref().is_some_and(Value::is_true)
    }

    pub fn number(&self) -> Result<Option<i64>, Error> {
        self.value.as_ref().map(|value| value.as_i64().ok_or_else(|| self.must_be("a whole number"))).transpose()
    }

    /// A negative number counts as 0.
    pub fn size(&self, default: usize) -> Result<usize, Error> {
        Ok(self.number()?.map_or(default, |number| usize::try_from(number).unwrap_or(0)))
    }

    pub fn text(&self) -> Result<Option<&str>, Error> {
        self.value.as_ref().map(|value| value.as_str().ok_or_else(|| self.must_be("a string"))).transpose()
    }

    pub fn required_text(&self) -> Result<&str, Error> {
        self.text()?.ok_or_else(|| self.must_be("a string"))
    }

    fn must_be(&self, kind: &str) -> Error {
        invalid(format!("`{}` must be {kind}", self.name))
    }
}
