//! Reads a request's JSON within limits.

use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::Response;
use futures_util::StreamExt;
use qconv_error::{Error, ensure, error, invalid};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::client::Client;
use super::error::{HttpError, dialect_of};
use crate::error::{RequestError, Result};

const MAX_BODY_MIB: usize = 32;
/// All that the parser takes.
const MAX_DEPTH: usize = 127;
/// A parsed value takes up to 200 bytes, however short its text.
const MAX_VALUES: usize = 1 << 21;
/// A number in an array takes less, and prompts of token ids have many.
const NUMBERS_PER_VALUE: usize = 4;
const DISCARD_TIME: Duration = Duration::from_secs(10);
/// A body of more bytes is read only in its turn, which bounds the memory of many that arrive together.
const LARGE_BYTES: usize = 1 << 20;
const LARGE_AT_ONCE: usize = 16;

static LARGE_TURNS: Semaphore = Semaphore::const_new(LARGE_AT_ONCE);

pub(super) struct Body {
    bytes: Vec<u8>,
    /// Held by a large one.
    _turn: Option<SemaphorePermit<'static>>,
}

impl Body {
    /// Takes the bytes. The turn lasts until the body is dropped.
    pub fn parse(&mut self) -> Result<Value, HttpError> {
        parse(&mut std::mem::take(&mut self.bytes))
    }

    /// The request's `model`, without building the rest.
    pub fn model(&mut self) -> Result<Option<String>, HttpError> {
        #[derive(Deserialize)]
        #[serde(expecting = "an object")]
        struct Named {
            model: Option<String>,
        }
        parse(&mut self.bytes).map(|Named { model }| model)
    }
}

/// Answers a request whose body has not been read.
pub(super) async fn refuse(request: Request, error: HttpError) -> Response {
    let dialect = dialect_of(&request);
    discard_unread(request).await;
    error.response(dialect)
}

pub(super) async fn read(request: Request) -> Result<Body, HttpError> {
    let limit = MAX_BODY_MIB << 20;
    if request.body().size_hint().lower() > limit as u64 {
        discard_unread(request).await;
        return Err(too_large(format!("is larger than {MAX_BODY_MIB} MiB")));
    }
    let client = Client::of(&request);
    let _waiting = client.waiting();
    let mut pieces = request.into_body().into_data_stream();
    let mut bytes = Vec::new();
    let mut turn = None;
    while let Some(piece) = pieces.next().await {
        let piece = piece.map_err(|error| unreadable(&client, error))?;
        if bytes.len() + piece.len() > limit {
            drop((bytes, turn));
            discard(pieces).await;
            return Err(too_large(format!("is larger than {MAX_BODY_MIB} MiB")));
        }
        if bytes.len() + piece.len() > LARGE_BYTES && turn.is_none() {
            // This wait is not the client's doing.
            let _working = client.working();
            turn = LARGE_TURNS.acquire().await.ok();
        }
        bytes.extend_from_slice(&piece);
    }
    Ok(Body { bytes, _turn: turn })
}

fn unreadable(client: &Client, error: axum::Error) -> HttpError {
    if client.is_late() {
        let error = error!("the request arrives too slowly", hint = "send it again, and check its Content-Length");
        return HttpError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", error);
    }
    HttpError::new(StatusCode::BAD_REQUEST, "unreadable_body", error!("cannot read the request: {error}"))
}

async fn discard_unread(request: Request) {
    // Such a client sends nothing until it is asked to.
    if !request.headers().contains_key(header::EXPECT) {
        let _waiting = Client::of(&request).waiting();
        discard(request.into_body().into_data_stream()).await;
    }
}

/// Most clients read no answer before they have sent everything, and would see only a broken connection.
async fn discard(mut pieces: BodyDataStream) {
    let _ = tokio::time::timeout(DISCARD_TIME, async { while let Some(Ok(_)) = pieces.next().await {} }).await;
}

fn too_large(problem: String) -> HttpError {
    let error = error!("the request {problem}", hint = "shorten the prompt, or send smaller images");
    HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", error)
}

fn parse<T: DeserializeOwned>(bytes: &mut [u8]) -> Result<T, HttpError> {
    let invalid = |error: Error| HttpError::new(StatusCode::BAD_REQUEST, "invalid_json", error);
    let Outline { depth, values, numbers } = outline(bytes);
    let too_deep = || error!("the request nests more than {MAX_DEPTH} levels deep", hint = "flatten it");
    ensure!(depth <= MAX_DEPTH, invalid(too_deep()));
    let count = values + numbers / NUMBERS_PER_VALUE;
    ensure!(count <= MAX_VALUES, too_large(format!("has more than {MAX_VALUES} JSON values")));
    serde_json::from_slice(bytes).map_err(|error| match error.is_data() {
        // serde's message would quote the request.
        true => RequestError::new("model", invalid!("the request must be an object with one string as `model`")).into(),
        false => invalid(error!("the request is not valid JSON: {error}")),
    })
}

#[derive(Debug, Default, PartialEq)]
struct Outline {
    depth: usize,
    /// Counting one too many for each empty array or object.
    values: usize,
    /// In arrays. They are not among the `values`.
    numbers: usize,
}

/// Measures JSON without building it. On the way, the half of a surrogate pair that JavaScript leaves when it cuts a
/// string short becomes U+FFFD.
fn outline(bytes: &mut [u8]) -> Outline {
    let unit = |bytes: &[u8], at: usize| {
        let digits = bytes.get(at..at + 6)?.strip_prefix(br"\u")?;
        u16::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut outline = Outline { values: 1, ..Outline::default() };
    let mut depth = 0usize;
    let mut in_string = false;
    let mut at = 0;
    while let Some(&byte) = bytes.get(at) {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => match unit(bytes, at) {
                Some(0xD800..0xDC00) if matches!(unit(bytes, at + 6), Some(0xDC00..0xE000)) => at += 11,
                Some(0xD800..0xE000) => bytes[at..at + 6].copy_from_slice(br"\ufffd"),
                _ => at += 1,
            },
            (false, b'[' | b'{' | b',') => {
                depth += usize::from(byte != b',');
                outline.depth = outline.depth.max(depth);
                match bytes[at + 1..].trim_ascii_start() {
                    [b'0'..=b'9', ..] => outline.numbers += 1,
                    _ => outline.values += 1,
                }
            }
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            _ => {}
        }
        at += 1;
    }
    outline
}

#[cfg(test)]
mod tests {
    use axum::extract::ConnectInfo;
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn large_bodies_take_turns_and_small_ones_do_not_wait() {
        let arrive = |length: usize| {
            let mut request = Request::new(vec![b' '; length].into());
            request.extensions_mut().insert(ConnectInfo(Client::new(Duration::MAX)));
            read(request).now_or_never()
        };
        let mut held: Vec<_> = (0..LARGE_AT_ONCE).map(|_| arrive(LARGE_BYTES + 1).unwrap()).collect();
        assert!(arrive(LARGE_BYTES + 1).is_none());
        assert!(arrive(LARGE_BYTES).is_some());
        held.pop();
        assert!(arrive(LARGE_BYTES + 1).is_some());
    }

    #[test]
    fn punctuation_in_strings_does_not_count() {
        let mut text = br#"{"a[\"{": [1, "\\", {"b": ",]]"}], "c": 2}"#.to_vec();
        assert_eq!(outline(&mut text), Outline { depth: 3, values: 6, numbers: 1 });
    }

    #[test]
    fn any_utf16_reads_as_its_lossy_decoding() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let units: Vec<u16> = (0..6).map(|_| [0xD83D, 0xDC4B, 0x5C, 0x22][random.usize(..4)]).collect();
            let escaped: String = units.iter().map(|unit| format!(r"\u{unit:04X}")).collect();
            let parsed = parse::<Value>(&mut format!(r#""\\ud83d{escaped}""#).into_bytes()).ok();
            assert_eq!(parsed, Some(format!(r"\ud83d{}", String::from_utf16_lossy(&units)).into()));
        }
    }
}
