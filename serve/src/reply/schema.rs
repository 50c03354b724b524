//! Finds a parameter's schema in that of its function, however that is put together.

use serde_json::Value;

/// Bounds each walk through a schema, whose references may form a cycle.
const MAX_SUBSCHEMAS: usize = 64;
/// They add nothing to a reference to an object's schema.
const IDLE_KEYWORDS: [&str; 9] =
    ["type", "title", "description", "deprecated", "$comment", "$schema", "$id", "$defs", "definitions"];

/// The schema that a local reference names.
pub(super) fn resolve<'a>(reference: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(reference.as_str()?.strip_prefix('#')?)
}

/// The schema that lists a function's parameters. Generators put it behind a `$ref`, or alone in an `allOf`.
pub(crate) fn arguments_schema<'a>(root: &'a Value) -> &'a Value {
    let next = |&schema: &&'a Value| {
        let mut keywords = schema.as_object()?.iter().filter(|(keyword, _)| !IDLE_KEYWORDS.contains(&keyword.as_str()));
        match keywords.next().filter(|_| keywords.next().is_none())? {
            (keyword, reference) if keyword == "$ref" => resolve(reference, root),
            (keyword, Value::Array(all)) if keyword == "allOf" && all.len() == 1 => all.first(),
            _ => None,
        }
    };
    std::iter::successors(Some(root), next).take(MAX_SUBSCHEMAS).last().unwrap_or(root)
}

/// `schemas`, and those that apply to the same value through a reference or as a branch.
pub(super) fn with_branches<'a>(mut schemas: Vec<&'a Value>, root: &'a Value) -> Vec<&'a Value> {
    for index in 0..MAX_SUBSCHEMAS {
        let Some(&schema) = schemas.get(index) else { break };
        schemas.extend(resolve(&schema["$ref"], root));
        let lists = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|keyword| schema[keyword].as_array());
        schemas.extend(lists.flatten().take(MAX_SUBSCHEMAS));
        schemas.extend(["then", "else"].into_iter().filter_map(|keyword| schema.get(keyword)));
    }
    schemas
}

/// Every schema that may apply to the parameter.
pub(super) fn of_parameter<'a>(root: &'a Value, name: &str) -> Vec<&'a Value> {
    let objects = with_branches(vec![root], root);
    let listed: Vec<&Value> = objects.iter().filter_map(|object| object["properties"].get(name)).collect();
    if !listed.is_empty() {
        return listed;
    }
    let by_pattern = objects.iter().filter_map(|object| object["patternProperties"].as_object()).flatten();
    let others = objects.iter().filter_map(|object| object.get("additionalProperties"));
    by_pattern.map(|(_, schema)| schema).chain(others).collect()
}
