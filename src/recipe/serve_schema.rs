//! The JSON schema of `[serve]`, from the flags of `qconv serve`.

use std::any::TypeId;

use clap::Arg;
use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use super::serve::{DEFAULTS, Definition, help, is_switch, takes_several};

pub fn schema(_: &mut SchemaGenerator) -> Schema {
    let mut properties = Map::from_iter(Definition::new().keys().map(|(key, arg)| (key, of_key(arg))));
    let defaults = json!({"description": "What a request gets for a field that it leaves out", "type": "object"});
    properties.insert(DEFAULTS.into(), defaults);
    json_schema!({"type": "object", "properties": properties, "additionalProperties": false})
}

fn of_key(arg: &Arg) -> Value {
    let one = of_value(arg);
    let mut schema = if takes_several(arg) { json!({"anyOf": [one, {"type": "array", "items": one}]}) } else { one };
    schema["description"] = help(arg).into();
    schema
}

fn of_value(arg: &Arg) -> Value {
    let is = |types: &[TypeId]| types.iter().any(|id| arg.get_value_parser().type_id() == *id);
    let names = Vec::from_iter(arg.get_possible_values().iter().map(|value| value.get_name().to_owned()));
    if is_switch(arg) {
        json!({"type": "boolean"})
    } else if !names.is_empty() {
        json!({"enum": names})
    } else if is(&[TypeId::of::<usize>(), TypeId::of::<u32>(), TypeId::of::<u16>()]) {
        json!({"type": "integer", "minimum": 0})
    } else if is(&[TypeId::of::<f64>()]) {
        json!({"type": "number"})
    } else if is(&[TypeId::of::<String>(), TypeId::of::<std::path::PathBuf>()]) {
        json!({"type": "string"})
    } else {
        // Such as a size, or `auto` in place of a number.
        json!({"type": ["string", "number"]})
    }
}
