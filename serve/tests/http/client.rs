//! Just enough HTTP/1.1 to send a request, read its response piece by piece, or hang up.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};

/// Turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// `target` is a method and a path; each of `headers` ends with a line break.
pub fn send(address: SocketAddr, target: &str, headers: &str, body: &str) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let length = body.len();
    let request = format!("{target} HTTP/1.1\r\nHost: {address}\r\nContent-Length: {length}\r\n{headers}\r\n{body}");
    socket.write_all(request.as_bytes()).unwrap();
    socket
}

pub struct Response {
    pub status: u16,
    pub headers: HashMap<String, String>,
    socket: BufReader<TcpStream>,
    unread: String,
}

fn line(socket: &mut impl BufRead) -> String {
    let mut line = String::new();
    assert!(socket.read_line(&mut line).unwrap() > 0, "the server hung up");
    line.trim_end().to_owned()
}

impl Response {
    pub fn read(socket: TcpStream) -> Self {
        let mut socket = BufReader::new(socket);
        let status = line(&mut socket).split(' ').nth(1).unwrap().parse().unwrap();
        let header = || line(&mut socket).split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
        Self { status, headers: std::iter::from_fn(header).collect(), socket, unread: String::new() }
    }

    fn text(&mut self, length: usize) -> String {
        let mut bytes = vec![0; length];
        self.socket.read_exact(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    /// The body, which must come with this status.
    #[track_caller]
    pub fn json(mut self, status: u16) -> Value {
        let text = self.text(self.headers["content-length"].parse().unwrap());
        assert_eq!(self.status, status, "{text}");
        assert_eq!(self.headers["content-type"], "application/json");
        serde_json::from_str(&text).unwrap()
    }

    pub fn body(mut self) -> String {
        self.text(self.headers["content-length"].parse().unwrap())
    }

    /// The lines of a stream's next event, or `None` at its end.
    pub fn event(&mut self) -> Option<String> {
        assert_eq!((self.status, self.headers["content-type"].as_str()), (200, "text/event-stream"));
        loop {
            let Some(end) = self.unread.find("\n\n") else {
                let length = usize::from_str_radix(&line(&mut self.socket), 16).unwrap();
                if length == 0 {
                    return None;
                }
                let text = self.text(length + 2);
                self.unread += &text[..length];
                continue;
            };
            return Some(self.unread.drain(..end + 2).as_str().trim_end().to_owned());
        }
    }

    /// The next chunk of a stream, or `None` at `[DONE]`.
    pub fn chunk(&mut self) -> Option<Value> {
        loop {
            if let Some(data) = self.event().expect("the stream ended without [DONE]").strip_prefix("data: ") {
                return (data != "[DONE]").then(|| serde_json::from_str(data).unwrap());
            }
        }
    }

    /// A stream whose events are named after their `type`, without those that only keep it alive.
    pub fn named_events(mut self) -> Vec<Value> {
        let parse = |event: String| {
            let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
            let data: Value = serde_json::from_str(data).unwrap();
            assert_eq!(data["type"], name);
            data
        };
        let events = std::iter::from_fn(|| self.event()).filter(|event| !event.starts_with(':'));
        events.map(parse).filter(|event| event["type"] != "ping").collect()
    }

    pub fn chunks(mut self) -> Vec<Value> {
        std::iter::from_fn(|| self.chunk()).collect()
    }

    /// A stream put together as a client does it, in the shape of a whole response.
    pub fn assembled(self) -> Value {
        let chunks = self.chunks();
        let mut whole = json!({"choices": []});
        for chunk in &chunks {
            assert_eq!(chunk["id"], chunks[0]["id"]);
            merge(&mut whole, &json!({"choices": chunk["choices"], "usage": chunk["usage"]}));
        }
        for choice in whole["choices"].as_array_mut().unwrap() {
            if let Some(mut message) = choice.as_object_mut().unwrap().remove("delta") {
                for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
                    call.as_object_mut().unwrap().remove("index");
                }
                choice["message"] = message;
            }
        }
        whole
    }
}

/// Strings and lists grow, and a list's items that have an `index` merge with the item there.
fn merge(whole: &mut Value, piece: &Value) {
    match (whole, piece) {
        (_, Value::Null) => {}
        (Value::String(text), Value::String(more)) => *text += more,
        (Value::Object(fields), Value::Object(more)) => {
            more.iter().for_each(|(key, value)| merge(fields.entry(key).or_insert(Value::Null), value));
        }
        (Value::Array(items), Value::Array(more)) => {
            for item in more {
                let index = item["index"].as_u64().map_or(items.len(), |index| index as usize);
                items.resize(items.len().max(index + 1), Value::Null);
                merge(&mut items[index], item);
            }
        }
        (whole, _) => *whole = piece.clone(),
    }
}
