//! Which part of a file an answer holds.

use reqwest::StatusCode;
use reqwest::blocking::Response;

use crate::http::header;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Range {
    /// Where in the file the body begins. `None` if the answer holds no part of it, or does not say which.
    pub start: Option<u64>,
    /// The length of the whole file, if the answer gives it.
    pub total: Option<u64>,
}

impl Range {
    /// `Content-Range` counts for more than the status, as some mirrors send a slice with 200.
    pub(crate) fn of(response: &Response) -> Self {
        let status = response.status();
        match header(response, "content-range").map(Self::parse) {
            Some(range) if status.is_success() => range,
            Some(range) => Self { start: None, ..range },
            None if status == StatusCode::OK => Self { start: Some(0), total: response.content_length() },
            None => Self { start: None, total: None },
        }
    }

    /// Reads `bytes FIRST-LAST/TOTAL`, in which `*` may stand for either side of the slash.
    fn parse(text: &str) -> Self {
        let text = text.to_ascii_lowercase();
        let (span, total) = text.strip_prefix("bytes").and_then(|rest| rest.split_once('/')).unwrap_or_default();
        let number = |text: &str| text.trim_matches([' ', '=']).parse::<u64>().ok();
        let start = span.split_once('-').and_then(|(first, last)| {
            let last = number(last)?;
            number(first).filter(|&first| first <= last)
        });
        Self { start, total: number(total) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_content_range_gives_only_what_it_says() {
        for (text, start, total) in [
            ("bytes 5-9/10", Some(5), Some(10)),
            ("Bytes=5-9/*", Some(5), None),
            ("bytes */10", None, Some(10)),
            ("bytes 9-5/10", None, Some(10)),
            ("bytes 99999999999999999999-5/", None, None),
            ("items 5-9/10", None, None),
            ("", None, None),
        ] {
            assert_eq!(Range::parse(text), Range { start, total }, "{text}");
        }
    }
}
