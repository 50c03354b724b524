//! OpenAI's Responses.

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use qconv_error::Kind;
use serde_json::{Map, Value, json};

use super::blocks::{Block, BlockKind, Blocks, Change};
use super::custom_calls::custom_input;
use super::{Header, Writer, timings, typed};
use crate::request::{self, Field, ItemShape, Tool, ToolKind};
use crate::{Delta, Finish, Generation, RequestError, Update};

pub(super) struct Responses {
    header: Header,
    /// The request's fields that a response repeats.
    settings: Map<String, Value>,
    tools: Vec<Tool>,
    blocks: Blocks,
    /// How many events have been sent.
    sequence: usize,
}

impl Responses {
    pub fn new(header: Header, request: &Field) -> Result<Self, RequestError> {
        let settings = [
            ("instructions", Value::Null),
            ("max_output_tokens", Value::Null),
            ("metadata", json!({})),
            ("parallel_tool_calls", true.into()),
            ("reasoning", Value::Null),
            ("temperature", Value::Null),
            ("text", json!({"format": {"type": "text"}})),
            ("tool_choice", "auto".into()),
            ("tools", json!([])),
            ("top_p", Value::Null),
        ];
        let setting = |(name, default): (&str, Value)| {
            let given = request.get(name);
            (name.to_owned(), if given.is_absent() { default } else { given.value.clone() })
        };
        let settings = settings.into_iter().map(setting).collect();
        let tools = request::response_tools(request)?;
        Ok(Self { header, settings, tools, blocks: Blocks::default(), sequence: 0 })
    }

    fn response(&self, status: &str, counted: Option<&Generation>) -> Value {
        // The last block is still being written then.
        let items = self.blocks.all.len().saturating_sub(usize::from(status == "in_progress"));
        let output: Value = (0..items).map(|index| self.item(index, true)).collect();
        let response = json!({
            "id": self.header.id,
            "object": "response",
            "created_at": self.header.created,
            "model": self.header.model,
            "status": status,
            "error": null,
            "incomplete_details": (status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            "output": output,
            "usage": counted.map(usage),
            "timings": counted.map(timings),
            "store": false,
        });
        joined(response, self.settings.clone().into())
    }

    fn final_status(&self) -> &'static str {
        if self.blocks.finish == Some(Finish::Length) { "incomplete" } else { "completed" }
    }

    fn tool(&self, kind: &BlockKind) -> Option<&Tool> {
        let BlockKind::Call { name, .. } = kind else { return None };
        self.tools.iter().find(|tool| tool.name() == name)
    }

    fn tool_kind(&self, kind: &BlockKind) -> &ToolKind {
        self.tool(kind).map_or(&ToolKind::Function, |tool| &tool.kind)
    }

    fn is_custom(&self, kind: &BlockKind) -> bool {
        matches!(self.tool_kind(kind), ToolKind::Custom(_))
    }

    fn item_id(&self, index: usize) -> String {
        let prefix = match &self.blocks.all[index].kind {
            BlockKind::Reasoning => "rs",
            BlockKind::Text => "msg",
            call if self.is_custom(call) => "ctc",
            BlockKind::Call { .. } => "fc",
        };
        format!("{}{index:02x}", self.header.id.replacen("resp", prefix, 1))
    }

    /// An item as it opens, or with all that it has.
    fn item(&self, index: usize, is_filled: bool) -> Value {
        let block @ Block { kind, text } = &self.blocks.all[index];
        let is_cut = index + 1 == self.blocks.all.len() && self.blocks.finish.is_none_or(|it| it == Finish::Length);
        let (mut status, text) = match is_filled {
            false => ("in_progress", ""),
            true => (if is_cut || block.is_unfinished() { "incomplete" } else { "completed" }, text.as_str()),
        };
        let content = || Vec::from_iter(is_filled.then(|| part(kind, text)));
        let mut item = match kind {
            BlockKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content()}),
            BlockKind::Text => json!({"type": "message", "role": "assistant", "content": content()}),
            BlockKind::Call { id, name } => joined(call(self.tool_kind(kind), name, text), json!({"call_id": id})),
        };
        if let (ToolKind::Item(shape), "incomplete") = (self.tool_kind(kind), status) {
            status = shape.unfinished;
        }
        if let Some((namespace, name)) = self.tool(kind).and_then(|tool| tool.namespace.as_ref()) {
            item = joined(item, json!({"namespace": namespace, "name": name}));
        }
        joined(item, json!({"id": self.item_id(index), "status": status}))
    }

    /// The events' names, after `response.`, with their own fields.
    fn events(&self, change: Change) -> Vec<(&'static str, Value)> {
        let (Change::Opened(index) | Change::Grew(index, _) | Change::Closed(index)) = change;
        let Block { kind, text } = &self.blocks.all[index];
        let of_item = |fields| joined(json!({"item_id": self.item_id(index), "output_index": index}), fields);
        let of_part = |fields| of_item(joined(json!({"content_index": 0}), fields));
        let item = |is_filled| json!({"output_index": index, "item": self.item(index, is_filled)});
        let mut events =
            Vec::from_iter(matches!(change, Change::Opened(_)).then(|| ("output_item.added", item(false))));
        let part_done = || ("content_part.done", of_part(json!({"part": part(kind, text)})));
        events.extend(match (&change, kind) {
            // Clients read such a call from its finished item.
            _ if matches!(self.tool_kind(kind), ToolKind::Item(_)) => Vec::new(),
            (Change::Opened(_), BlockKind::Call { .. }) => Vec::new(),
            (Change::Opened(_), _) => vec![("content_part.added", of_part(json!({"part": part(kind, "")})))],
            (Change::Grew(_, delta), BlockKind::Reasoning) => {
                vec![("reasoning_text.delta", of_part(json!({"delta": delta})))]
            }
            (Change::Grew(_, delta), BlockKind::Text) => {
                vec![("output_text.delta", of_part(json!({"delta": delta, "logprobs": []})))]
            }
            // The bare text is known once the JSON around it is whole.
            (Change::Grew(..), _) if self.is_custom(kind) => Vec::new(),
            (Change::Grew(_, delta), _) => vec![("function_call_arguments.delta", of_item(json!({"delta": delta})))],
            (Change::Closed(_), BlockKind::Reasoning) => {
                vec![("reasoning_text.done", of_part(json!({"text": text}))), part_done()]
            }
            (Change::Closed(_), BlockKind::Text) => {
                vec![("output_text.done", of_part(json!({"text": text, "logprobs": []}))), part_done()]
            }
            (Change::Closed(_), _) if self.is_custom(kind) => vec![
                ("custom_tool_call_input.delta", of_item(json!({"delta": input(text)}))),
                ("custom_tool_call_input.done", of_item(json!({"input": input(text)}))),
            ],
            (Change::Closed(_), BlockKind::Call { name, .. }) => {
                vec![("function_call_arguments.done", of_item(json!({"name": name, "arguments": text})))]
            }
        });
        events.extend(matches!(change, Change::Closed(_)).then(|| ("output_item.done", item(true))));
        events
    }

    fn event(&mut self, name: &str, fields: Value) -> Event {
        self.sequence += 1;
        typed(joined(json!({"type": format!("response.{name}"), "sequence_number": self.sequence - 1}), fields))
    }
}

/// One object with the fields of two.
fn joined(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

fn part(kind: &BlockKind, text: &str) -> Value {
    match kind {
        BlockKind::Reasoning => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}

/// A call in the form that its tool's client expects.
fn call(kind: &ToolKind, name: &str, arguments: &str) -> Value {
    match kind {
        ToolKind::Function => json!({"type": "function_call", "name": name, "arguments": arguments}),
        ToolKind::Custom(_) => json!({"type": "custom_tool_call", "name": name, "input": input(arguments)}),
        ToolKind::Item(ItemShape { call, key, blank, .. }) => {
            let mut item: Value = serde_json::from_str(blank).expect("it is JSON");
            item[key] = joined(item[key].take(), serde_json::from_str(arguments).unwrap_or_default());
            joined(item, json!({"type": call}))
        }
    }
}

fn input(arguments: &str) -> String {
    custom_input(arguments).unwrap_or_default()
}

fn usage(generation: &Generation) -> Value {
    let usage = generation.usage();
    json!({
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens()},
        "total_tokens": usage.prompt + usage.completion,
    })
}

impl Writer for Responses {
    fn whole(&mut self, replies: Vec<Delta>, generation: &Generation) -> Response {
        replies.into_iter().for_each(|reply| drop(self.blocks.push(reply)));
        Json(self.response(self.final_status(), Some(generation))).into_response()
    }

    fn opening(&mut self, _: &Generation) -> Vec<Event> {
        vec![self.event("created", json!({"response": self.response("in_progress", None)})), self.keep_alive()]
    }

    fn update(&mut self, update: Update, _: &Generation) -> Vec<Event> {
        let events: Vec<_> =
            self.blocks.push(update.delta).into_iter().flat_map(|change| self.events(change)).collect();
        events.into_iter().map(|(name, fields)| self.event(name, fields)).collect()
    }

    fn closing(&mut self, generation: &Generation) -> Vec<Event> {
        let status = self.final_status();
        vec![self.event(status, json!({"response": self.response(status, Some(generation))}))]
    }

    fn failure(&mut self, error: RequestError) -> Vec<Event> {
        let code = if error.kind == Kind::Invalid { "invalid_prompt" } else { "server_error" };
        let response =
            joined(self.response("failed", None), json!({"error": {"code": code, "message": error.to_string()}}));
        vec![self.event("failed", json!({"response": response}))]
    }

    fn keep_alive(&mut self) -> Event {
        self.event("in_progress", json!({"response": self.response("in_progress", None)}))
    }
}
