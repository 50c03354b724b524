//! Jinja's filters that the engine lacks, or has with fewer arguments or other rules.

use std::borrow::Cow;
use std::sync::Arc;

use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, Rest, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};

use super::arguments::{Given, bind, named};
use super::print::string;
use super::{json, strings};
use crate::text::fuel;

pub(super) fn add_to(environment: &mut Environment) {
    environment.add_filter("center", center);
    environment.add_filter("dictsort", dictsort);
    environment.add_filter("filesizeformat", minijinja_contrib::filters::filesizeformat);
    environment.add_filter("float", float);
    environment.add_filter("indent", indent);
    environment.add_filter("int", int);
    environment.add_filter("join", join);
    environment.add_filter("sort", sort);
    environment.add_filter("string", string);
    environment.add_filter("tojson", json::tojson);
    environment.add_filter("trim", trim);
    environment.add_filter("truncate", truncate);
    environment.add_filter("wordcount", wordcount);
    for name in ["e", "escape", "forceescape"] {
        environment.add_filter(name, escape);
    }
    for (name, filter) in [("select", filters::select as ByTest), ("reject", filters::reject)] {
        environment.add_filter(name, move |state: &mut State, value, test: Option<String>, rest| {
            filter(state, value, test.map(Cow::from), rest).map(generator)
        });
    }
    for (name, filter) in [("selectattr", filters::selectattr as ByAttribute), ("rejectattr", filters::rejectattr)] {
        environment.add_filter(name, move |state: &mut State, value, path: String, test: Option<String>, rest| {
            filter(state, value, path.into(), test.map(Cow::from), rest).map(generator)
        });
    }
    environment.add_filter("map", |state: &mut State, value, rest| filters::map(state, value, rest).map(generator));
}

type Items = Result<Vec<Value>, Error>;
type ByTest = fn(&mut State, Value, Option<Cow<str>>, Rest<ValueOrKwargs>) -> Items;
type ByAttribute = fn(&mut State, Value, Cow<str>, Option<Cow<str>>, Rest<ValueOrKwargs>) -> Items;

/// In Python these filters give a generator, which is true even if it yields nothing.
fn generator(items: Vec<Value>) -> Value {
    if items.is_empty() { Value::from_object(EmptyGenerator) } else { items.into() }
}

#[derive(Debug)]
struct EmptyGenerator;

impl Object for EmptyGenerator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Empty
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

fn center(state: &State, value: &Value, given: Given) -> Result<String, Error> {
    let [width] = bind(&given.into_values(), ["width"])?;
    strings::pad(state, &string(state, value)?, "center", width.size(80)?, " ")
}

fn dictsort(state: &State, value: &Value, given: Given) -> Result<Value, Error> {
    fuel::charge_value(state, value)?;
    filters::dictsort(value, named(given, ["case_sensitive", "by", "reverse"])?)
}

fn sort(state: &State, value: Value, given: Given) -> Result<Value, Error> {
    filters::sort(state, value, named(given, ["reverse", "case_sensitive", "attribute"])?)
}

fn escape(state: &State, value: &Value) -> Result<String, Error> {
    const ENTITIES: [(char, &str); 5] = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    Ok(ENTITIES.iter().fold(string(state, value)?, |text, (c, entity)| text.replace(*c, entity)))
}

fn no_options() -> Kwargs {
    std::iter::empty::<(&str, Value)>().collect()
}

/// Python reads a number with white space around it.
fn stripped(value: &Value) -> Value {
    value.as_str().map_or_else(|| value.clone(), |text| text.trim().into())
}

fn float(state: &State, value: &Value, given: Given) -> Result<Value, Error> {
    let [default] = bind(&given.into_values(), ["default"])?;
    filters::float(state, &stripped(value), default.value.or(Some(0.0.into())), no_options())
}

fn int(state: &State, value: &Value, given: Given) -> Result<Value, Error> {
    let [default, base] = bind(&given.into_values(), ["default", "base"])?;
    let base = base.number()?.and_then(|base| base.try_into().ok());
    filters::int(state, &stripped(value), default.value.or(Some(0.into())), base, no_options())
}

fn indent(state: &State, text: &str, given: Given) -> Result<String, Error> {
    let [width, first, blank] = bind(&given.into_values(), ["width", "first", "blank"])?;
    let margin = match width.text() {
        Ok(Some(margin)) => margin.to_owned(),
        _ => strings::pad(state, "", "ljust", width.size(4)?, " ")?,
    };
    let mut indented = String::new();
    for (index, line) in strings::lines(&format!("{text}\n"), false).into_iter().enumerate() {
        fuel::charge_bytes(state, margin.len() + line.len())?;
        let has_margin = if index == 0 { first.flag() } else { blank.flag() || !line.is_empty() };
        indented.extend([if index > 0 { "\n" } else { "" }, if has_margin { &margin } else { "" }, line]);
    }
    Ok(indented)
}

fn join(state: &mut State, value: &Value, given: Given) -> Result<String, Error> {
    let [separator, attribute] = bind(&given.into_values(), ["d", "attribute"])?;
    let separator = string(state, &separator.value.unwrap_or_default())?;
    let items = match attribute.value {
        Some(path) => state.apply_filter("map", &[value.clone(), Kwargs::from_iter([("attribute", path)]).into()])?,
        None => value.clone(),
    };
    let text = |item| fuel::charge_bytes(state, separator.len()).and_then(|()| string(state, &item));
    Ok(items.try_iter()?.map(text).collect::<Result<Vec<_>, _>>()?.join(&separator))
}

fn trim(state: &State, value: &Value, given: Given) -> Result<String, Error> {
    let [characters] = bind(&given.into_values(), ["chars"])?;
    strings::strip(state, &string(state, value)?, "strip", characters.text()?).map(str::to_owned)
}

fn truncate(state: &State, value: &Value, given: Given) -> Result<Value, Error> {
    let [length, cuts_words, end, leeway] = bind(&given.into_values(), ["length", "killwords", "end", "leeway"])?;
    let length = length.size(255)?;
    let text = string(state, value)?;
    if value.len().unwrap_or(0) <= length.saturating_add(leeway.size(5)?) {
        return Ok(value.clone());
    }
    let end = end.text()?.unwrap_or("...");
    let kept: String = text.chars().take(length.saturating_sub(end.chars().count())).collect();
    let words = kept.rsplit_once(' ').filter(|_| !cuts_words.flag()).map(|(words, _)| words);
    Ok([words.unwrap_or(&kept), end].concat().into())
}

fn wordcount(state: &State, value: &Value) -> Result<usize, Error> {
    Ok(string(state, value)?.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty()).count())
}
