//! Ends the text before the first stop string, which may span any number of tokens.

use std::sync::Arc;

use super::partial_marker_start;

#[derive(Clone)]
pub(super) struct StopFilter {
    /// None is empty.
    stops: Arc<[String]>,
    held: String,
    /// The index of the one that ended the text.
    found: Option<usize>,
}

impl StopFilter {
    pub fn new(stops: &[String]) -> Self {
        Self { stops: stops.into(), held: String::new(), found: None }
    }

    pub fn found(&self) -> Option<&str> {
        self.found.map(|index| self.stops[index].as_str())
    }

    /// The text that is certainly before any stop string. The stop string that is complete first counts.
    pub fn push(&mut self, text: &str, is_last: bool) -> String {
        if self.found.is_some() {
            return String::new();
        }
        self.held += text;
        let find = |(index, stop): (usize, &String)| self.held.find(stop).map(|at| (at + stop.len(), at, index));
        let end = if let Some((_, at, index)) = self.stops.iter().enumerate().filter_map(find).min() {
            self.found = Some(index);
            at
        } else {
            let partial = self.stops.iter().map(|stop| partial_marker_start(&self.held, stop)).min();
            partial.filter(|_| !is_last).unwrap_or(self.held.len())
        };
        self.held.drain(..end).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_back_only_what_could_be_a_stop_string() {
        let mut filter = StopFilter::new(&["END".into()]);
        assert_eq!(
            ["aE", "N", "x", "EN", "Db", "c"].map(|text| filter.push(text, false)),
            ["a", "", "ENx", "", "", ""]
        );
        assert_eq!(filter.found(), Some("END"));
    }

    #[test]
    fn agrees_with_checking_after_every_character() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut word =
            |length| (0..random.usize(length)).map(|_| ['a', 'b', '世'][random.usize(..3)]).collect::<String>();
        for _ in 0..2000 {
            let stops = [word(2..6), word(3..5)];
            let pieces: Vec<String> = (0..6).map(|_| word(0..5)).collect();
            let text = pieces.concat();
            let mut prefixes = text.char_indices().map(|(at, c)| &text[..at + c.len_utf8()]);
            let expected = prefixes.find_map(|prefix| stops.iter().filter_map(|stop| prefix.strip_suffix(stop)).min());

            let mut filter = StopFilter::new(&stops);
            let given: String = pieces.iter().map(|piece| filter.push(piece, false)).collect();
            assert_eq!(given + &filter.push("", true), expected.unwrap_or(&text), "{stops:?} {pieces:?}");
            assert_eq!(filter.found().is_some(), expected.is_some());
        }
    }
}
