//! Chooses token sequences from several texts.

/// Tokens in an ordinary calibration sequence.
pub(super) const SHORT: usize = 512;
/// Recurrent state and distant keys behave differently late in a sequence, so one in every [`LONG_EVERY`] tokens is
/// this long.
const LONG: usize = 4096;
const LONG_EVERY: usize = 16384;

/// `count` indices spread evenly over `0..total`.
pub(crate) fn spread(count: usize, total: usize) -> impl Iterator<Item = usize> {
    let count = count.min(total);
    (0..count).map(move |index| (2 * index + 1) * total / (2 * count))
}

/// Up to `amount` tokens in pieces of `length`. The texts take turns until they run out, and each one's pieces are
/// spread over the whole of it.
pub(super) fn pieces(texts: &[Vec<u32>], amount: usize, length: usize) -> Vec<Vec<u32>> {
    let mut shares = vec![0; texts.len()];
    let mut turns = Vec::new();
    let mut left = amount.min(texts.iter().map(Vec::len).sum());
    while left > 0 {
        for (index, text) in texts.iter().enumerate() {
            let tokens = length.min(text.len() - shares[index]).min(left);
            if tokens > 0 {
                turns.push((index, shares[index], tokens));
                shares[index] += tokens;
                left -= tokens;
            }
        }
    }
    let cut = |(index, before, tokens): (usize, usize, usize)| {
        let (unused, count) = (texts[index].len() - shares[index], shares[index].div_ceil(length));
        let start = before + unused * (before / length) / count;
        texts[index][start..start + tokens].to_vec()
    };
    turns.into_iter().map(cut).collect()
}

/// Joins the last pieces into a few long sequences, if there are enough of them and the model's context allows.
pub(super) fn with_long_sequences(mut pieces: Vec<Vec<u32>>, context: usize) -> Vec<Vec<u32>> {
    let count = pieces.iter().map(Vec::len).sum::<usize>() / LONG_EVERY;
    let mut long = vec![Vec::new(); count];
    for sequence in &mut long {
        while let Some(piece) = pieces.pop_if(|piece| sequence.len() + piece.len() <= LONG.min(context)) {
            sequence.splice(..0, piece);
        }
    }
    pieces.extend(long);
    pieces
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// Every token is distinct, and tells its text and position.
    fn texts(lengths: &[usize]) -> Vec<Vec<u32>> {
        lengths.iter().zip(0..).map(|(&length, text)| (0..length as u32).map(|at| text << 20 | at).collect()).collect()
    }

    #[test]
    fn the_amount_is_exact_and_nothing_repeats() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..200 {
            let lengths: Vec<usize> = (0..random.usize(1..5)).map(|_| random.usize(..900)).collect();
            let (amount, length) = (random.usize(1..2500), random.usize(1..300));
            let tokens = pieces(&texts(&lengths), amount, length).concat();
            assert_eq!(tokens.len(), amount.min(lengths.iter().sum()));
            assert_eq!(tokens.iter().collect::<HashSet<_>>().len(), tokens.len());
        }
    }

    #[test]
    fn texts_get_equal_shares_from_their_whole_length() {
        let tokens = pieces(&texts(&[100_000, 5000, 512]), 4608, 512).concat();
        let share = |text| tokens.iter().filter(|&&token| token >> 20 == text).count();
        assert_eq!([share(0), share(1), share(2)], [2048, 2048, 512]);
        assert!(tokens.iter().any(|token| (70_000..100_000).contains(token)));
    }

    #[test]
    fn long_sequences_need_enough_tokens_and_context() {
        let longest = |amount, context| {
            let sequences = with_long_sequences(pieces(&texts(&[50_000]), amount, SHORT), context);
            assert_eq!(sequences.concat().len(), amount);
            sequences.iter().map(Vec::len).max().unwrap()
        };
        assert_eq!([longest(8192, 8192), longest(16384, 8192), longest(32768, 2048)], [512, 4096, 2048]);
    }
}
