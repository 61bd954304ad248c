//! A tool's JSON Schema as a Python signature.

use serde_json::Value;

use super::names::Names;
use super::text;

/// Types nested deeper than this are not annotated.
const MAX_TYPE_DEPTH: usize = 4;

struct Parameter<'a> {
    key: &'a str,
    name: String,
    schema: &'a Value,
    is_required: bool,
}

pub struct Signature<'a> {
    parameters: Vec<Parameter<'a>>,
    /// The name of `**arguments`, if the schema leaves room for more than it lists.
    rest: Option<String>,
}

impl<'a> Signature<'a> {
    pub fn new(schema: &'a Value) -> Self {
        let required: std::collections::HashSet<_> = list(&schema["required"]).filter_map(Value::as_str).collect();
        let properties = schema["properties"].as_object();
        let mut names = Names::reserving(&[]);
        let assigned = names.assign(properties.into_iter().flatten().map(|(key, _)| key.as_str()));
        let parameters = properties.into_iter().flatten().zip(assigned);
        let parameters = parameters.map(|((key, schema), name)| Parameter {
            key,
            name,
            schema,
            is_required: required.contains(&**key),
        });
        let extends =
            ["allOf", "anyOf", "oneOf", "$ref", "patternProperties"].iter().any(|key| schema.get(key).is_some());
        let requires_unlisted = required.iter().any(|key| properties.is_none_or(|listed| !listed.contains_key(*key)));
        let is_open = match schema.get("additionalProperties") {
            Some(allowed) if *allowed != false => true,
            Some(_) => extends,
            None => extends || requires_unlisted || properties.is_none(),
        };
        Signature { parameters: parameters.collect(), rest: is_open.then(|| names.unique("arguments")) }
    }

    /// `path: str, limit: int = 50`. Python lets no required parameter follow an optional one, so
    /// such a one gets `...` too, and the broker refuses a call that leaves it out.
    pub fn parameters(&self) -> String {
        let mut needs_default = false;
        let written = self.parameters.iter().map(|Parameter { name, schema, is_required, .. }| {
            needs_default |= !is_required;
            let default = schema.get("default").filter(|_| !is_required).and_then(text::scalar);
            match (annotation(schema, 0), needs_default.then(|| default.unwrap_or_else(|| "...".into()))) {
                (Some(kind), Some(default)) => format!("{name}: {kind} = {default}"),
                (Some(kind), None) => format!("{name}: {kind}"),
                (None, Some(default)) => format!("{name}={default}"),
                (None, None) => name.clone(),
            }
        });
        written.chain(self.rest.iter().map(|rest| format!("**{rest}"))).collect::<Vec<_>>().join(", ")
    }

    /// The dict of a call's arguments, under the schema's names.
    pub fn arguments(&self) -> String {
        let listed =
            self.parameters.iter().map(|parameter| format!("{}: {}", text::string(parameter.key), parameter.name));
        format!("{{{}}}", listed.chain(self.rest.iter().map(|rest| format!("**{rest}"))).collect::<Vec<_>>().join(", "))
    }

    pub fn renamed(&self) -> String {
        let renamed = self.parameters.iter().filter(|parameter| parameter.key != parameter.name);
        let pairs =
            renamed.map(|parameter| format!("{}: {}", text::string(parameter.key), text::string(&parameter.name)));
        format!("{{{}}}", pairs.collect::<Vec<_>>().join(", "))
    }

    /// The optional arguments for which None can only mean that they are left out.
    pub fn not_null(&self) -> String {
        let optional =
            self.parameters.iter().filter(|parameter| !parameter.is_required && excludes_null(parameter.schema));
        text::tuple(optional.map(|parameter| parameter.key))
    }

    pub fn document(&self, description: &str) -> String {
        let mut text = description.trim().replace("\r\n", "\n");
        let mut separator = if text.is_empty() { "" } else { "\n\n" };
        for Parameter { name, schema, .. } in &self.parameters {
            let choices: Vec<_> = list(&schema["enum"]).filter_map(text::scalar).collect();
            let choices = (!choices.is_empty()).then(|| format!("One of {}.", choices.join(", ")));
            let notes: Vec<_> =
                schema["description"].as_str().map(str::trim).into_iter().chain(choices.as_deref()).collect();
            if !notes.is_empty() {
                text += &format!("{separator}{name}: {}", notes.join(" "));
                separator = "\n";
            }
        }
        text
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn kinds(schema: &Value) -> impl Iterator<Item = &str> {
    list(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str)
}

fn alternatives(schema: &Value) -> impl Iterator<Item = &Value> {
    list(&schema["anyOf"]).chain(list(&schema["oneOf"]))
}

fn excludes_null(schema: &Value) -> bool {
    kinds(schema).next().is_some() && kinds(schema).all(|kind| kind != "null")
        || schema["enum"].as_array().is_some_and(|choices| !choices.contains(&Value::Null))
        || alternatives(schema).next().is_some() && alternatives(schema).all(excludes_null)
}

/// In built-in types alone, so that the module needs no import to make sense of it.
fn annotation(schema: &Value, depth: usize) -> Option<String> {
    let inner = |schema| annotation(schema, depth + 1).filter(|_| depth < MAX_TYPE_DEPTH);
    let of_kind = |kind| match kind {
        "string" => Some("str".into()),
        "integer" => Some("int".into()),
        "number" => Some("float".into()),
        "boolean" => Some("bool".into()),
        "null" => Some("None".into()),
        "object" => Some("dict".into()),
        "array" => Some(inner(&schema["items"]).map_or_else(|| "list".into(), |items| format!("list[{items}]"))),
        _ => None,
    };
    let mut members: Vec<String> = kinds(schema).map(of_kind).collect::<Option<_>>()?;
    if members.is_empty() {
        members = alternatives(schema).map(inner).collect::<Option<_>>()?;
    }
    let mut seen = std::collections::HashSet::new();
    members.retain(|member| seen.insert(member.clone()));
    (1..=8).contains(&members.len()).then(|| members.join(" | "))
}
