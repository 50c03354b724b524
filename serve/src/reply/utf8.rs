//! Holds back the bytes of a character until its last token arrives.

#[derive(Clone, Default)]
pub(super) struct Utf8Decoder {
    held: Vec<u8>,
}

impl Utf8Decoder {
    /// Bytes that no continuation can repair become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend_from_slice(bytes);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let end = self.held.len() - if unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.held.drain(..end).as_slice()).into_owned()
    }

    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.held)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_appears_with_its_last_byte() {
        let mut decoder = Utf8Decoder::default();
        assert_eq!(
            "é\u{fffd}".bytes().map(|byte| decoder.push(&[byte])).collect::<Vec<_>>(),
            ["", "é", "", "", "\u{fffd}"]
        );
    }

    #[test]
    fn any_bytes_in_any_pieces_decode_as_they_do_at_once() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet = "a世👋é".as_bytes();
        for _ in 0..2000 {
            let bytes: Vec<u8> = (0..12).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            let mut decoder = Utf8Decoder::default();
            let text: String = bytes.chunks(random.usize(1..5)).map(|piece| decoder.push(piece)).collect();
            assert_eq!(text + &decoder.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}
